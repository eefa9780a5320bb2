"""Lints the workbooks in a verifier directory."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from proctor.authoring.check.task_files import MAX_SOURCE_BYTES
from proctor.authoring.profile.tables import profile_workbook
from proctor.errors import UsageError
from proctor.utils.phrases import format_count
from proctor_oracle.findings import Finding

_VALUE_READ = re.compile(r"data_only *= *True|\b(?:read_excel|ExcelFile)\(")
_WORKBOOK_READ = re.compile(r"\b(?:load_workbook|read_excel|ExcelFile)\(")
_RECALCULATION = re.compile(r"(?i)\b(soffice|libreoffice|ssconvert)\b")


def lint_workbooks(verifier_paths: Mapping[str, Path], sources: Iterable[str]) -> Iterator[Finding]:
    """Report each workbook with formulas that the verifier's `sources` would read as None or 0.

    Each finding's `file` is a key of `verifier_paths`.
    """
    source = "\n".join(sources)
    value_read_count = len(_VALUE_READ.findall(source))
    if not value_read_count:
        return
    # Otherwise the tests may compare this workbook's formulas, or compute their values first.
    reads_only_values = value_read_count >= len(_WORKBOOK_READ.findall(source))
    is_certain = reads_only_values and not _RECALCULATION.search(source)
    for name, path in verifier_paths.items():
        if uncached_count := _count_uncached_formulas(path):
            yield Finding(
                "uncached-formulas",
                "error" if is_certain and path.name in source else "advice",
                f"{name} has no cached value for {format_count(uncached_count, 'formula')}, so the tests"
                " read None or a placeholder 0, which equals any other formula that has not been calculated",
                "open and save it in a spreadsheet program, or expect the values in the test itself",
                file=name,
                line=1,
                cause="workbook",
            )


def _count_uncached_formulas(path: Path) -> int:
    if path.suffix.lower() not in (".xlsx", ".xlsm") or path.stat().st_size > MAX_SOURCE_BYTES:
        return 0
    try:
        sheets = profile_workbook(path)["sheets"]
    except UsageError:  # A corrupt workbook may be a test's input.
        return 0
    return sum(sheet.get("formulas_without_cached_value", 0) for sheet in sheets.values())
