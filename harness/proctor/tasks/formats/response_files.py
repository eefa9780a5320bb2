"""Reads the files that mock replies name in `file`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from proctor.tasks.parsing.document import Document
from proctor_mocks.http_messages import ResponseFile
from proctor_mocks.tools import MockReply

MAX_RESPONSE_FILE_BYTES = 16 << 20

ReplyT = TypeVar("ReplyT", bound=MockReply)


def load_response_files(
    reply: ReplyT, node: Document, resolve_path: Callable[[Document, str], Path]
) -> ReplyT:
    """Return `reply`, which is defined at `node`, with the content of its files and its nested replies'."""
    updates: dict[str, Any] = {}
    if reply.file and reply.file.content is None:
        file_node = node.find_nearest("file")
        path = resolve_path(file_node, reply.file.path)
        if not path.is_file() or path.stat().st_size > MAX_RESPONSE_FILE_BYTES:
            raise file_node.build_error(
                f"{reply.file.path!r} is not a regular file of at most {MAX_RESPONSE_FILE_BYTES >> 20} MiB; "
                "set `file` to one that is"
            )
        updates["file"] = ResponseFile(path=reply.file.path, content=path.read_bytes())
    for key in "rules", "sequence":
        if children := getattr(reply, key, None):
            updates[key] = [
                load_response_files(child, node.find_nearest(key, index), resolve_path)
                for index, child in enumerate(children)
            ]
    return reply.model_copy(update=updates)
