"""Notices mocks and tracers on the methods that a shorter way would pass by."""

import sys
from operator import attrgetter, is_
from types import FunctionType, SimpleNamespace

_code_of = attrgetter("__code__")


class Methods:
    """Some of PyMongo's methods, given as `{class: "name name"}`."""

    def __init__(self, names: dict[type, str]) -> None:
        self.names = names
        self._classes = SimpleNamespace(**{owner.__name__: owner for owner in names})
        self._find = attrgetter(*(f"{owner.__name__}.{name}" for owner in names for name in names[owner].split()))
        self._known: tuple[tuple[object, ...], tuple[object, ...]] = ((object(),), ())

    def are_untouched(self) -> bool:
        found, (functions, codes) = self._find(self._classes), self._known
        # By identity, since a wrapt proxy equals what it wraps. ddtrace leaves the function, and swaps its code.
        if all(map(is_, found, functions)) and ("ddtrace" not in sys.modules or tuple(map(_code_of, found)) == codes):
            return True
        if not all(map(_is_pymongos, found)):
            return False
        self._known = found, tuple(map(_code_of, found))
        return True


def _is_pymongos(function: object) -> bool:
    return (
        type(function) is FunctionType
        and function.__globals__.get("__name__", "").startswith("pymongo.")
        and not any(map(callable, function.__code__.co_consts))  # as ddtrace's code has, and none that was compiled
    )
