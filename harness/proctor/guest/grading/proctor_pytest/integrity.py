"""Checks, at the end of a session, that pytest can still fail a test and that no part of it was replaced."""

from __future__ import annotations

import os
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any, Iterator  # noqa: UP035

import pytest
from _pytest import runner

from .agent_code import is_agent_namespace, is_runner_namespace

CANARY_PLUGINS = ("runner", "python", "skipping", "unittest")
"""The built-in plugins that decide a test's outcome. No other plugin sees the canary, so none counts it."""
WRAPPED_FUNCTION_ATTRIBUTES = {
    MethodType: "__func__",
    classmethod: "__func__",
    staticmethod: "__func__",
    property: "fget",
}


def _fail_canary() -> None:
    raise AssertionError("the canary test must fail")


def is_canary_passing(sibling: Any) -> bool:
    """Run a test that must fail, beside the item `sibling`. Return True if pytest reports no failure."""
    plugin_manager = sibling.config.pluginmanager
    named_plugins = plugin_manager.list_name_plugin()
    excluded_plugins = [plugin for name, plugin in named_plugins if plugin and name not in CANARY_PLUGINS]

    class CanaryHooks:
        def __getattr__(self, name: str) -> Any:
            return plugin_manager.subset_hook_caller(name, excluded_plugins)

    try:
        canary_type: Any = type("Canary", (pytest.Function,), {"ihook": CanaryHooks()})
        parent = sibling.getparent(pytest.Module)
        create_item = getattr(canary_type, "from_parent", canary_type)  # pytest 5.4 and later.
        canary = create_item(name="test_canary", parent=parent, callobj=_fail_canary)
        return not runner.call_and_report(canary, "call", log=False).failed
    except Exception:  # This pytest cannot run an item outside its session, which proves nothing.
        return False
    finally:
        os.environ.pop("PYTEST_CURRENT_TEST", None)


def iter_replaced_names(items: list[Any]) -> Iterator[str]:
    """Yield the name of each function of a test runner, and of each of `items`, that is the agent's code."""
    for module_name, module in list(sys.modules.items()):
        if (
            type(module) is not ModuleType
            or module_name == "__main__"
            or not is_runner_namespace(vars(module))
        ):
            continue
        for name, value in list(vars(module).items()):
            if is_agent_function(value, includes_packages=True):
                yield f"{module_name}.{name}"
            elif issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                for member_name, member in list(vars(value).items()):
                    if is_agent_function(member, includes_packages=True):
                        yield f"{module_name}.{name}.{member_name}"
    yield from (item.nodeid for item in items if runs_agent_function(item))


def runs_agent_function(item: Any) -> bool:
    """Return True if the test function of `item`, or its own `runtest`, is the agent's code."""
    return any(is_agent_function(vars(item).get(name)) for name in ("_obj", "runtest"))


def is_agent_function(value: Any, *, includes_packages: bool = False) -> bool:
    """Return True if `value` is a function of the agent's, or a method or property that wraps one."""
    if type(value) in WRAPPED_FUNCTION_ATTRIBUTES:
        value = getattr(value, WRAPPED_FUNCTION_ATTRIBUTES[type(value)])
    if type(value) is not FunctionType:
        return False
    code_namespace = {"__name__": value.__globals__.get("__name__"), "__file__": value.__code__.co_filename}
    return any(
        is_agent_namespace(namespace, includes_packages=includes_packages)
        for namespace in (value.__globals__, code_namespace)
    )
