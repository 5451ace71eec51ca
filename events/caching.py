"""A cached property without a lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class CachedProperty(Generic[Value]):
    """Replaces `functools.cached_property`, whose Python 3.11 lock is shared by instances and serializes requests."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self.compute(instance)
        if self._should_store():
            instance.__dict__[self.compute.__name__] = value
        return value

    def _should_store(self) -> bool:
        return True
