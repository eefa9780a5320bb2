"""Gives each session its own instances of a task's modules, so that trials do not share module globals."""

from __future__ import annotations

import importlib
import random
import sys
from pathlib import Path
from types import ModuleType


class ModuleNamespaces:
    """Swaps the entries of `sys.modules` for the modules in `directory`. Other modules are imported once."""

    def __init__(self, directory: Path) -> None:
        paths = [path.relative_to(directory).with_suffix("") for path in directory.rglob("*.py")]
        names = {".".join(name.parts) for path in paths for name in (path, *path.parents)}
        self._names = [name for name in names if name and name.partition(".")[0] not in sys.modules]
        self._active_session: int | None = None
        self._modules_by_session: dict[int, dict[str, ModuleType]] = {}

    def import_module(self, session: int, name: str) -> ModuleType:
        """Make `session` the active one, and return its instance of the module `name`."""
        if session != self._active_session:
            modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
            if self._active_session is not None:
                self._modules_by_session[self._active_session] = modules
            sys.modules.update(self._modules_by_session.pop(session, {}))
            self._active_session = session
        if name not in sys.modules:
            random.seed(0)
        return importlib.import_module(name)

    def release_session(self, session: int) -> None:
        self._modules_by_session.pop(session, None)
        if session == self._active_session:
            self._active_session = None
