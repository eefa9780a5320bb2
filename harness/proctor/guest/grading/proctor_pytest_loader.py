"""Adds `proctor_pytest.plugin` to the built-in plugins of any pytest that a verifier starts.

An option or a variable such as PYTEST_PLUGINS would not do: a script can overwrite it, and pytest would
fail in a script that overwrites PYTHONPATH. Every Python process imports this module, so it stays small.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PLUGIN_PACKAGE = "proctor_pytest"
MIN_PYTHON_VERSION = (3, 7)


class PytestConfigLoader(SourceFileLoader):
    def exec_module(self, module: "Any") -> None:
        super().exec_module(module)
        module.default_plugins = (*module.default_plugins, PLUGIN_PACKAGE + ".plugin")


class PluginFinder:
    """Finds the plugin's package whatever sys.path is, and gives `_pytest.config` a PytestConfigLoader."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == PLUGIN_PACKAGE:
            return PathFinder.find_spec(name, [os.path.dirname(__file__)])
        if name != "_pytest.config":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = PytestConfigLoader(name, spec.loader.path)
        return spec


if os.path.exists(os.environ.get("PROCTOR_REPORT_CHANNEL", "")) and sys.version_info >= MIN_PYTHON_VERSION:
    sys.meta_path.insert(0, PluginFinder)
