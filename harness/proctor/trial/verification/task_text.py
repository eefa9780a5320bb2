"""The programs and paths that a step's prompt and its verifier's files name."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from proctor.tasks.model import Task

MAX_SOURCE_BYTES = 256 * 1024
MAX_CACHED_SOURCES = 64


@dataclass(frozen=True)
class Text:
    source: str = ""

    @cached_property
    def words(self) -> frozenset[str]:
        """Each file name or command, in lower case. A path is split into its components."""
        return frozenset(word.rstrip(".") for word in re.findall(r"[\w.+-]+", self.source.lower()))

    def has_word(self, word: str) -> bool:
        return word.lower() in self.words

    def has_path(self, path: str) -> bool:
        """Return True if the text has `path`, other than as the start or the end of a longer path."""
        pattern = rf"(?<![\w./-])(\./)?{re.escape(path)}/?(?![\w/-]|\.\w)"
        return path in self.source and bool(re.search(pattern, self.source))

    def has_quoted(self, name: str) -> bool:
        return any(f"{quote}{name}{quote}" in self.source for quote in "\"'`")


@dataclass(frozen=True)
class TaskText:
    prompt: Text = Text()
    verifier: Text = Text()
    """The verifier's text files, without their comment lines."""

    def has_word(self, word: str) -> bool:
        return self.prompt.has_word(word) or self.verifier.has_word(word)


async def read_task_text(task: Task) -> TaskText:
    assert task.verifier
    prompts = [task.system or "", *(message.content for message in task.messages), task.prompt]
    directories = task.verifier.folder, task.verifier.underlay
    verifier_text = await asyncio.to_thread(_read_verifier_text, directories, task.digest)
    return TaskText(Text("\n".join(prompts)), verifier_text)


@lru_cache(maxsize=MAX_CACHED_SOURCES)
def _read_verifier_text(directories: Iterable[Path | None], _task_digest: str) -> Text:
    """Skip binary files, and those above MAX_SOURCE_BYTES, which are data. `_task_digest` is a cache key."""
    paths = [path for directory in directories if directory for path in directory.rglob("*")]
    contents = [
        path.read_bytes() for path in paths if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES
    ]
    source = b"\n".join(content for content in contents if b"\0" not in content)
    return Text(re.sub(r"(?m)^[ \t]*#.*", "", source.decode(errors="replace")))
