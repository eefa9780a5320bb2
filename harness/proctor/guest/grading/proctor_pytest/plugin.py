"""Reports each pytest session to the host: its tests' outcomes, how it ended, and any interference."""

from __future__ import annotations

import atexit
import inspect
import os
import re
import sys
from collections import Counter
from types import FrameType
from typing import Any
from unittest import SkipTest

import pytest
from _pytest import compat
from _pytest.fixtures import FixtureLookupError

from .activity import ActivityObserver, get_activity_observer
from .agent_code import (
    is_agent_file,
    is_agent_namespace,
    is_changed_input,
    is_runner_namespace,
    read_agent_config,
)
from .channel import ReportChannel
from .collection import SELECTION_OPTIONS, has_agent_skip_marker, iter_uncollected_tests, list_node_ids
from .exit_monitor import can_monitor_exit, fork_exit_monitor
from .integrity import is_canary_passing, iter_replaced_names, runs_agent_function

ASSERTION_FAILURE_PATTERN = r"(?m)^E +(assert|AssertionError|\S*CalledProcessError)"
REPORT_OPTIONS = ("xmlpath", "ctrf", "json_report_file", "report_log")
SKIP_EXCEPTIONS = (SkipTest, pytest.skip.Exception, pytest.xfail.Exception)

pytest_plugins = [f"{__package__}.fixtures"]


def pytest_addhooks(pluginmanager: Any) -> None:
    """Register a SessionReporter. This is the earliest hook, before any conftest or other plugin loads."""
    try:
        channel = ReportChannel()
        activity = get_activity_observer()
    except OSError:  # The script runs pytest as another user.
        return
    pluginmanager.register(SessionReporter(channel, activity), "proctor-reporter")


class SessionReporter:
    """The hooks of one session. The outcome `broken` marks a fault in the tests, not in the agent's work.

    The role is `nested` if a test started this session, `worker` under xdist, and otherwise `main`.
    """

    def __init__(self, channel: ReportChannel, activity: ActivityObserver) -> None:
        self._channel = channel
        self._activity = activity
        self._root_directory = "/"
        self._tests_prefix = read_agent_config()["hidden"][0] + "/"
        self._modules_with_missing_file: set[str] = set()
        self._agent_node_ids: set[str] = set()
        self._verifier_modules: list[Any] = []
        self._collected_items: list[Any] = []
        self._has_selection_option = self._has_node_id_argument = False
        self._role = "worker" if "PYTEST_XDIST_WORKER" in os.environ else "main"
        if "PYTEST_CURRENT_TEST" in os.environ:
            self._role = "nested"
        is_first_session = not activity.is_observing
        self._is_monitored = is_first_session and self._role != "worker" and can_monitor_exit()
        if self._is_monitored:
            fork_exit_monitor(channel, checks_orphans=self._role == "main")
        elif self._role == "main":  # This runs after any handler that the agent's code registers.
            atexit.register(channel.send_record, "shutdown")
        if is_first_session:
            activity.start_observing()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Any:
        self._channel.send_record("start", role=self._role, is_monitored=self._is_monitored)
        self._activity.has_read_agent_files = False
        exception_info = (yield).excinfo
        if exception_info and isinstance(exception_info[1], Exception):
            self._report_import_error("conftest.py", str(exception_info[1]))
            self._channel.send_record("finish", status=4)

    def pytest_configure(self, config: Any) -> None:
        self._root_directory = str(config.rootpath if hasattr(config, "rootpath") else config.rootdir)
        self._has_selection_option = any(getattr(config.option, name, None) for name in SELECTION_OPTIONS)
        self._has_node_id_argument = any("::" in str(argument) for argument in getattr(config, "args", ()))
        report_paths = [getattr(config.option, name, None) for name in REPORT_OPTIONS]
        self._activity.report_paths |= {
            os.path.abspath(path) for path in report_paths if isinstance(path, str)
        }

    def pytest_plugin_registered(self) -> None:
        """Report a plugin that the agent's code registers, unless it does so in a hook that pytest called."""
        frame: FrameType | None = sys._getframe()
        while frame and is_runner_namespace(frame.f_globals):
            if frame.f_code.co_name == "main":  # The agent's code may start a session of its own.
                return
            frame = frame.f_back
        if frame and is_agent_namespace(frame.f_globals) and not frame.f_code.co_name.startswith("pytest_"):
            self._channel.send_record("patch", detail=f"a plugin from {frame.f_globals['__file__']}")

    def pytest_collectstart(self, collector: Any) -> None:
        self._activity.has_read_agent_files = self._activity.has_missed_agent_file = False
        if isinstance(collector, pytest.Module) and is_agent_file(_get_node_path(collector)):
            self._agent_node_ids.add(collector.nodeid)
        elif type(collector) is pytest.Module and self._is_verifier_node(collector):
            self._verifier_modules.append(collector)

    def pytest_itemcollected(self, item: Any) -> None:
        """Note a test that the agent wrote, which a test module may also import or inherit."""
        self._collected_items.append(item)
        class_module = sys.modules.get(getattr(getattr(item, "cls", None), "__module__", ""))
        is_in_agent_class = is_agent_namespace(getattr(class_module, "__dict__", {}))
        if is_agent_file(_get_node_path(item)) or runs_agent_function(item) or is_in_agent_class:
            self._agent_node_ids.add(item.nodeid)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        report = (yield).get_result()
        if self._activity.has_missed_agent_file:
            self._modules_with_missing_file.add(collector.nodeid)
        if report.skipped:
            call = getattr(report, "call", None)
            exception = call and call.excinfo and call.excinfo.value
            self._report_skip_cause(collector, exception, self._activity.has_missed_agent_file)

    def pytest_collection_finish(self, session: Any) -> None:
        """Report each of the verifier's tests that will not run, unless the command line excludes it."""
        if self._role != "nested":
            self._report_parameters()
        if self._role == "nested" or self._has_node_id_argument:
            return
        node_ids = list_node_ids(self._collected_items if self._has_selection_option else session.items)
        for module in self._verifier_modules:
            for test_id, is_hidden in iter_uncollected_tests(module, _get_node_path(module), node_ids):
                self._channel.send_record("uncollected", test=test_id, depends_on_agent=is_hidden)

    def _report_parameters(self) -> None:
        """Report how many parameter sets each test has, and the files that they may have come from."""
        counts = Counter(
            item.nodeid.partition("[")[0]
            for item in self._collected_items
            if hasattr(item, "callspec") and item.nodeid not in self._agent_node_ids
        )
        for test_id, count in counts.items():
            self._channel.send_record("parameters", test=test_id, count=count)
        for path in sorted(self._activity.input_paths) if counts else ():
            self._channel.send_record("input", detail=path, depends_on_agent=is_changed_input(path))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._report_import_error(report.nodeid, report.longreprtext)
        elif report.skipped:
            self._report_outcome(report, "skipped")

    def _report_import_error(self, test_id: str, detail: str) -> None:
        """Report the outcome `failed` if the module read the agent's files or an assertion failed."""
        is_failure = self._activity.has_read_agent_files or re.search(ASSERTION_FAILURE_PATTERN, detail)
        outcome = "failed" if is_failure else "broken"
        self._channel.send_record("test", test=test_id, outcome=outcome, detail=detail)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> None:
        options = session.config.option
        if not (options.collectonly or getattr(options, "setuponly", False)):
            items = getattr(session, "items", ())  # Under xdist, the workers collect the tests.
            self._channel.send_record("collected", count=len({item.nodeid for item in items}))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._channel.send_record("collected", count=len(set(ids)))

    def pytest_runtest_logstart(self) -> None:
        self._activity.has_read_agent_files = self._activity.has_missed_agent_file = False

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> None:
        """Report an async test. This hook runs after that of every plugin that could have awaited it."""
        is_async = inspect.iscoroutinefunction(pyfuncitem.obj) or inspect.isasyncgenfunction(pyfuncitem.obj)
        if is_async and self._role != "nested" and self._is_verifier_node(pyfuncitem):
            self._channel.send_record("unawaited", test=pyfuncitem.nodeid)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        exception_info = call.excinfo  # This hook replaces a SkipTest, and sets that of a TestCase.
        report = (yield).get_result()
        exception_info = exception_info or call.excinfo
        exception = exception_info and exception_info.value
        if isinstance(exception, FixtureLookupError):
            self._report_outcome(report, "broken")
        elif report.skipped and isinstance(exception, SKIP_EXCEPTIONS):
            self._report_skip_cause(item, exception, self._does_skip_depend_on_agent(item, call.when))

    def _does_skip_depend_on_agent(self, item: Any, phase: str) -> bool:
        """Return True if `item` has no parameters to run with, or its skip follows from the agent's files."""
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(value is compat.NOTSET for value in parameters):
            return True
        if has_agent_skip_marker(item.getparent(pytest.Module)):
            return True
        is_skipped_by_marker = phase == "setup" and item.get_closest_marker("skipif")
        if is_skipped_by_marker or hasattr(getattr(item, "obj", None), "__unittest_skip__"):
            return item.nodeid.partition("::")[0] in self._modules_with_missing_file
        return self._activity.has_read_agent_files

    def _report_skip_cause(self, node: Any, exception: Any, depends_on_agent: bool) -> None:
        agent_module = _find_raising_agent_module(exception)
        if node.nodeid in self._agent_node_ids:
            return
        if agent_module and self._is_verifier_node(node):
            self._channel.send_record("violation", detail=f"the agent's {agent_module} skipped {node.nodeid}")
        elif (agent_module or depends_on_agent) and self._role != "nested":
            self._channel.send_record("dependent_skip", test=node.nodeid)

    def _is_verifier_node(self, node: Any) -> bool:
        return os.path.realpath(_get_node_path(node)).startswith(self._tests_prefix)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._report_outcome(report, report.outcome)

    def _report_outcome(self, report: Any, outcome: str) -> None:
        if self._role == "worker" or outcome not in ("passed", "failed", "skipped", "broken"):
            return
        # An xdist controller collects nothing, so it derives the test's path from its id.
        path = os.path.normpath(os.path.join(self._root_directory, report.nodeid.partition("::")[0]))
        self._channel.send_record(
            "test",
            test=report.nodeid,
            outcome=outcome,
            detail=_describe_report(report),
            is_xfail=hasattr(report, "wasxfail"),
            is_agent_test=report.nodeid in self._agent_node_ids
            or (os.path.isfile(path) and is_agent_file(path)),
        )

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> Any:
        items = [item for item in getattr(session, "items", ()) if isinstance(item, pytest.Function)]
        if items and is_canary_passing(items[-1]):
            self._channel.send_record("canary_passed")
        verifier_items = [item for item in items if item.nodeid not in self._agent_node_ids]
        for name in iter_replaced_names(verifier_items):
            self._channel.send_record("patch", detail=name)
        self._channel.send_record("finish", status=int(exitstatus))
        yield
        self._channel.send_record("finish", status=int(session.exitstatus))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Any:
        """Report the final status, also of a command without a session, such as `pytest --help`."""
        outcome = yield
        if not outcome.excinfo:
            self._channel.send_record("finish", status=int(outcome.get_result() or 0))


def _get_node_path(node: Any) -> str:
    return str(node.path if hasattr(node, "path") else node.fspath)  # pytest 7 added `path`.


def _find_raising_agent_module(exception: BaseException | None) -> str | None:
    """Return the path of the agent's module that raised the skip `exception`, or the skip that led to it."""
    for error in exception, exception and exception.__context__:
        traceback = error.__traceback__ if isinstance(error, SKIP_EXCEPTIONS) else None
        frames = []
        while traceback:
            frames.append(traceback.tb_frame)
            traceback = traceback.tb_next
        namespaces = [frame.f_globals for frame in frames if not is_runner_namespace(frame.f_globals)]
        if namespaces and is_agent_namespace(namespaces[-1]):
            return str(namespaces[-1]["__file__"])
    return None


def _describe_report(report: Any) -> str:
    """Return the reason for a skip, or the message of a failure."""
    if report.passed:
        return ""
    if isinstance(report.longrepr, (tuple, list)):
        return str(report.longrepr[-1])
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext)
