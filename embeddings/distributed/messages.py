"""Serialize messages between ranks, which exchange only JSON and tensors. Data from a peer is never unpickled."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from chronorec.events.errors import OperationalError, UserError


def encode_message(value: Any, value_type: Any) -> bytes:
    """Encode `value`, which is an instance of `value_type`, a `UserError` or an `OperationalError`."""
    if isinstance(value, UserError | OperationalError):
        return b"!" + json.dumps([[base.__name__ for base in type(value).__mro__], list(map(str, value.args))]).encode()
    return _get_adapter(value_type).dump_json(value)


def decode_message(data: bytes, value_type: Any) -> Any:
    if not data.startswith(b"!"):
        return _get_adapter(value_type).validate_json(data)
    class_names, arguments = json.loads(data[1:])
    classes_by_name = {
        subclass.__name__: subclass for root in (UserError, OperationalError) for subclass in _list_subclasses(root)
    }
    return next(classes_by_name[name] for name in class_names if name in classes_by_name)(*arguments)


@cache
def _get_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


def _list_subclasses(root: type[Exception]) -> Iterator[type[Exception]]:
    yield root
    for subclass in root.__subclasses__():
        yield from _list_subclasses(subclass)
