"""The tests' side of `import_as_agent`. An untrusted reply yields only data, proxies and exceptions."""

from __future__ import annotations

import builtins
import json
import os
import selectors
import subprocess
import time
from pathlib import Path
from typing import Any, NoReturn

import pytest

from . import module_server
from .module_server import decode_value, encode_value

MAX_REPLY_BYTES = 64 * 1024**2
PIPE_CHUNK_BYTES = 64 * 1024
MALFORMED_REPLY_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


class ModuleProcess:
    """The process in which the agent's module `name` runs. After a crash, the next import starts another."""

    def __init__(self, name: str, directory: Path) -> None:
        self._name = name
        self._directory = directory
        self._process: subprocess.Popen[bytes] | None = None
        self._exception_types: dict[str, type[Exception]] = {}
        self._proxies: dict[int, ObjectProxy] = {}
        self._timeout = 0.0

    def import_module(self, timeout: float) -> Any:
        """Return a proxy of the module. Each later operation has `timeout` seconds."""
        __tracebackhide__ = True
        self._timeout = timeout
        self._get_process()
        return self.send_request("import", self._name)

    def _get_process(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._process = subprocess.Popen(
                ["as-agent", "python3", "-B", module_server.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=self._directory,
                bufsize=0,
            )
        return self._process

    def stop_process(self) -> None:
        if self._process:
            with self._process:
                self._process.terminate()
        self._process = None
        self._proxies.clear()

    def send_request(self, operation: str, *arguments: Any) -> Any:
        """Return the result of `operation` in the module's process, or raise a copy of its exception."""
        __tracebackhide__ = True
        request = {"operation": operation, "arguments": encode_value(arguments, self._encode_proxy)}
        reply_line = self._exchange_lines(json.dumps(request).encode() + b"\n")
        try:
            reply = json.loads(reply_line)
            if "value" in reply:
                return decode_value(reply["value"], self._decode_object)
            exception_type = self._decode_exception_type(*reply["error"][1])
            exception = exception_type.__new__(exception_type)  # Some constructors need several arguments.
            exception.args = (str(reply["message"]),)
        except MALFORMED_REPLY_ERRORS:
            self._fail_test(f"sent a malformed reply to {operation!r}: {bytes(reply_line[:200])!r}")
        raise exception

    def _exchange_lines(self, request: bytes) -> bytearray:
        """Write `request`, and read one line, within the timeout."""
        __tracebackhide__ = True
        process = self._get_process()
        assert process.stdin and process.stdout
        os.set_blocking(process.stdin.fileno(), False)
        deadline = time.monotonic() + self._timeout
        unsent_data = memoryview(request)
        reply = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdin, selectors.EVENT_WRITE)
            selector.register(process.stdout, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                if time.monotonic() > deadline:
                    self._fail_test(f"timed out after {self._timeout:g} s")
                for key, _ in selector.select(deadline - time.monotonic()):
                    if key.fileobj is process.stdout:
                        chunk = os.read(key.fd, PIPE_CHUNK_BYTES)
                        if not chunk:
                            self._fail_test("exited before it replied")
                        reply += chunk
                        continue
                    try:
                        unsent_data = unsent_data[os.write(key.fd, unsent_data) :]
                    except BrokenPipeError:
                        self._fail_test("exited before it replied")
                    if not unsent_data:
                        selector.unregister(process.stdin)
                if len(reply) > MAX_REPLY_BYTES:
                    self._fail_test(f"returned more than {MAX_REPLY_BYTES // 1024**2} MB")
        return reply

    def _fail_test(self, reason: str) -> NoReturn:
        self.stop_process()
        pytest.fail(f"the agent's module {self._name} {reason}", pytrace=False)

    def _encode_proxy(self, value: Any) -> Any:
        if type(value) is not ObjectProxy:
            raise TypeError(f"import_as_agent cannot pass a {type(value).__name__}; pass data instead")
        if self._proxies.get(value._object_id) is not value:
            pytest.fail(f"{value!r} belongs to another process, or to one that exited", pytrace=False)
        return ["object", value._object_id]

    def _decode_object(self, tag: str, payload: Any) -> Any:
        if tag == "exception":
            return self._decode_exception_type(*payload)
        object_id, type_name = payload
        return self._proxies.setdefault(object_id, ObjectProxy(self, object_id, str(type_name)))

    def _decode_exception_type(self, name: str, bases: list[Any]) -> type[Exception]:
        """Return a built-in Exception type, or an empty subclass. Neither can skip a test or stop pytest."""
        if not bases:
            builtin_type = getattr(builtins, name)
            if not issubclass(builtin_type, Exception):
                raise TypeError(f"{name} is not an Exception type")
            return builtin_type  # type: ignore[no-any-return]
        if name not in self._exception_types:
            base_types = tuple(self._decode_exception_type(*payload) for _, payload in bases)
            self._exception_types[name] = type(name.rpartition(".")[2], base_types, {})
        return self._exception_types[name]


class ObjectProxy:
    """An object in a ModuleProcess. It equals only itself, so the agent's `__eq__` decides no assertion."""

    def __init__(self, process: ModuleProcess, object_id: int, type_name: str) -> None:
        vars(self).update(_process=process, _object_id=object_id, _type_name=type_name)

    def __repr__(self) -> str:
        return f"<the agent's {self._type_name} object>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pytest and numpy probe for protocols such as `__array__`.
            raise AttributeError(f"import_as_agent does not expose the private attribute {name}")
        return self._process.send_request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._process.send_request("setattr", self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._process.send_request("call", self, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._process.send_request("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._process.send_request("setitem", self, key, value)

    def __len__(self) -> Any:
        return self._process.send_request("len", self)

    def __iter__(self) -> Any:
        return self._process.send_request("iter", self)

    def __next__(self) -> Any:
        return self._process.send_request("next", self)

    def __bool__(self) -> Any:
        return self._process.send_request("bool", self)

    def __str__(self) -> Any:
        return self._process.send_request("str", self)
