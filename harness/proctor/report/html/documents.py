"""Builds the page data of a document's preview, within a time limit for the whole page."""

import hashlib
import json
import time
from typing import Any

from proctor.documents import extraction
from proctor.errors import MachineError

MAX_TOTAL_SEC = 20
"""The default time for all of a page's documents."""
MIN_REPORT_SEC = 5.0
MAX_RUN_DURATION_FRACTION = 0.05


def compute_report_timeout(run_duration_sec: float) -> float:
    """Return the seconds that `report.html` may spend on previews, which delay the end of the run."""
    return min(MAX_TOTAL_SEC, max(MIN_REPORT_SEC, run_duration_sec * MAX_RUN_DURATION_FRACTION))


class DocumentPreviewer:
    """Extracts each distinct file once, because many trials share an expected file or an output."""

    def __init__(self, timeout_sec: float = MAX_TOTAL_SEC) -> None:
        self._remaining_sec = timeout_sec
        self._max_cpu_sec = min(extraction.MAX_CPU_SEC, max(MIN_REPORT_SEC, round(timeout_sec)))
        self._preview_by_key: dict[tuple[str, bytes], dict[str, Any]] = {}

    def build_preview(self, name: str, path: str, max_chars: int) -> tuple[dict[str, Any] | None, int]:
        """Return the `text` and preview of the file at `path`, or an `error`, and their length as JSON.

        Return None if `name` is not that of a document.
        """
        document_format = extraction.get_document_format(name)
        if document_format is None:
            return None, 0
        with open(path, "rb") as file:
            content = file.read(extraction.MAX_FILE_BYTES + 1)
        key = document_format, hashlib.sha256(content).digest()
        preview = self._preview_by_key.get(key) or self._extract_preview(content, document_format)
        length = len(json.dumps(preview))
        if length > max_chars:
            return {"error": "its content exceeds the report's size limit"}, 0
        self._preview_by_key[key] = preview
        return preview, length

    def _extract_preview(self, content: bytes, document_format: str) -> dict[str, Any]:
        if self._remaining_sec <= 0:
            return {
                "error": "other documents used the page's time for previews; open the trial in `proctor view`"
            }
        start_time = time.monotonic()
        try:
            document = extraction.extract_document(
                content, document_format, with_preview=True, max_cpu_sec=self._max_cpu_sec
            )
            return {"text": document.text, "preview": document.preview, "sheets": document.sheets}
        except (extraction.UnreadableDocumentError, MachineError) as error:
            return {"error": str(error)}
        finally:
            self._remaining_sec -= time.monotonic() - start_time
