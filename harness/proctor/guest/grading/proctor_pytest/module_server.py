"""`python3 module_server.py`: imports the agent's modules for `import_as_agent`, and answers requests.

Each request and reply is one line of JSON. This file also defines the encoding of values for the client.
"""

from __future__ import annotations

import builtins
import importlib
import json
import operator
import os
import sys
import traceback
from base64 import b64decode, b64encode
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, Callable  # noqa: UP035

COLLECTION_TYPES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
SCALAR_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bool": (bool, bool, bool),
    "int": (int, hex, lambda digits: int(digits, 16)),  # Python limits the length of a decimal string.
    "float": (float, float, float),
    "str": (str, str.__str__, str),
    "complex": (complex, str, complex),
    "bytes": (bytes, lambda data: b64encode(data).decode(), b64decode),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "range": (range, lambda span: [span.start, span.stop, span.step], lambda bounds: range(*bounds)),
    "slice": (slice, lambda span: [span.start, span.stop, span.step], lambda bounds: slice(*bounds)),
    "Decimal": (Decimal, str, Decimal),
    "Fraction": (Fraction, lambda ratio: [ratio.numerator, ratio.denominator], lambda pair: Fraction(*pair)),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: timedelta(*parts),
    ),
    "Path": (PurePath, str, Path),
}
"""The type, encoder and decoder of each tag. A subclass precedes its base class."""
OPERATIONS: dict[str, Callable[..., Any]] = {
    "import": importlib.import_module,
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    **{function.__name__: function for function in (getattr, setattr, len, iter, next, bool, str)},
}


def encode_value(value: Any, encode_object: Callable[[Any], Any]) -> Any:
    """Return `value` as a JSON pair of a tag and a payload. `encode_object` handles what is not data."""
    if value is None:
        return ["None", None]
    for tag, (value_type, encode_scalar, _) in SCALAR_CODECS.items():
        if isinstance(value, value_type):
            return [tag, encode_scalar(value)]
    if isinstance(value, dict):
        return ["dict", [encode_value(pair, encode_object) for pair in value.items()]]
    for tag, collection_type in COLLECTION_TYPES.items():
        if isinstance(value, collection_type):
            return [tag, [encode_value(element, encode_object) for element in value]]
    return encode_object(value)


def decode_value(encoded_value: Any, decode_object: Callable[[str, Any], Any]) -> Any:
    """Invert `encode_value`. `decode_object` receives each tag that is not that of a data type."""
    tag, payload = encoded_value
    if tag == "None":
        return None
    if tag in SCALAR_CODECS:
        return SCALAR_CODECS[tag][2](payload)
    if tag == "dict":
        return dict(decode_value(pair, decode_object) for pair in payload)
    if tag in COLLECTION_TYPES:
        return COLLECTION_TYPES[tag](decode_value(element, decode_object) for element in payload)
    return decode_object(tag, payload)


class ModuleServer:
    """Keeps each object that is not data, so that the client can refer to it by its id."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}

    def handle_request(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            arguments = decode_value(request["arguments"], lambda _, object_id: self._objects[object_id])
            return {"value": encode_value(OPERATIONS[request["operation"]](*arguments), self._encode_object)}
        except Exception as error:
            if not isinstance(error, StopIteration):
                traceback.print_exc()
            return {"error": _encode_exception_type(type(error)), "message": str(error)}

    def _encode_object(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Exception):
            return _encode_exception_type(value)
        self._objects[id(value)] = value
        return ["object", [id(value), type(value).__name__]]


def _encode_exception_type(exception_type: type) -> Any:
    """Encode a built-in exception type as its name, and any other as its name and its bases."""
    if getattr(builtins, exception_type.__name__, None) is exception_type:
        return ["exception", [exception_type.__name__, []]]
    bases = [_encode_exception_type(base) for base in exception_type.__bases__ if issubclass(base, Exception)]
    return ["exception", [f"{exception_type.__module__}.{exception_type.__qualname__}", bases]]


def main() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the module prints must not become a reply.
    sys.path[0] = os.getcwd()
    server = ModuleServer()
    for line in requests:
        reply = server.handle_request(json.loads(line))
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
