"""The process that parses documents. It exits when its standard input closes.

A request is a line of JSON followed by the file's bytes, and a reply is a line of JSON.
"""

import json
import resource
import signal
import sys
from typing import Any

from proctor.documents.extraction import UnreadableDocumentError
from proctor.documents.readers import read_document
from proctor.documents.secret_scan import scan_document

MAX_MEMORY_BYTES = 1024**3
_MAX_REASON_CHARS = 200


def serve_requests() -> None:
    if sys.platform == "linux":  # macOS does not enforce this limit.
        inherited_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if not 0 <= inherited_limit < MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies, sys.stdout = sys.stdout, sys.stderr  # A parser that prints must not corrupt a reply.
    for line in sys.stdin.buffer:
        header = json.loads(line)
        content = sys.stdin.buffer.read(header["size"])
        # The default action of SIGPROF ends the process, even inside a C extension.
        signal.setitimer(signal.ITIMER_PROF, header["max_cpu_sec"])
        reply = _build_reply(content, header)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


def _build_reply(content: bytes, header: dict[str, Any]) -> dict[str, Any]:
    document_format = header["format"]
    try:
        if "secrets" in header:
            return {"secret_names": scan_document(content, document_format, header["secrets"])}
        return vars(read_document(content, document_format, with_preview=header["with_preview"]))
    except ImportError:
        raise
    except UnreadableDocumentError as error:
        return {"error": str(error)}
    except MemoryError:
        pass  # The traceback holds the memory until this block ends.
    except Exception as error:  # The parsers' exceptions have no common base class.
        reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARS].encode(errors="replace").decode()
        return {"error": f"it is not a valid {document_format} file ({reason})"}
    return {"error": f"reading it takes more than {MAX_MEMORY_BYTES >> 30} GB of memory"}


if __name__ == "__main__":
    serve_requests()
