"""A pool's settings, and the checks on what users pass for them."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TypedDict

UNLIMITED = math.inf

Seconds = float | str | timedelta
Count = int | str


class SettingsKeywords(TypedDict, total=False):
    """The settings as callers write them. None is no limit."""

    max_size: Count | None
    min_size: Count | None
    acquire_timeout: Seconds | None
    max_waiting: Count | None
    max_connecting: Count | None
    connect_timeout: Seconds | None
    max_idle: Seconds | None
    max_lifetime: Seconds | None
    max_uses: Count | None
    check_after: Seconds | None
    leak_after: Seconds | None


class StallTimeout(float):
    """An `acquire_timeout` that runs only while the queue stands still. A plain number is a limit on the whole wait."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    """Normalised settings. Times are in seconds, and "no limit" is infinity."""

    max_size: float = 10
    min_size: float = 0
    acquire_timeout: float = StallTimeout(30)
    max_waiting: float = UNLIMITED
    max_connecting: float = 2
    connect_timeout: float = 20.0
    max_idle: float = 600.0
    max_lifetime: float = 3600.0
    max_uses: float = UNLIMITED
    check_after: float = 1.0
    leak_after: float = UNLIMITED

    def updated(self, given: Mapping[str, object]) -> "Settings":
        """These settings with `given` on top. Raises `TypeError` or `ValueError` naming a bad one."""
        settings = dataclasses.replace(self, **{name: read(name, value) for name, value in given.items()})
        if settings.min_size > settings.max_size:
            raise ValueError(f"min_size ({settings.min_size}) is above max_size ({settings.max_size})")
        return settings


def _number(name: str, value: object, kind: str, zero: bool) -> float:
    if value is None:
        return UNLIMITED
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(f"{name} must be {kind}, not {type(value).__name__}")
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not (number >= 0 if zero else number > 0):
        raise ValueError(f"{name} must be {kind}, {'0 or more' if zero else 'above 0'}")
    return number


def count(name: str, value: object, zero: bool = False) -> float:
    number = _number(name, value, "a whole number", zero)
    if number == UNLIMITED:
        return number
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number")
    return int(number)


def seconds(name: str, value: object, zero: bool = True) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return _number(name, value, "a number of seconds", zero)


def _wait(name: str, value: object) -> float:
    number = seconds(name, value)
    return StallTimeout(number) if isinstance(value, StallTimeout) else number


_READERS: dict[str, Callable[[str, object], float]] = {
    "max_size": lambda name, value: count(name, value, zero=True) or UNLIMITED,
    "min_size": lambda name, value: count(name, 0 if value is None else value, zero=True),
    "acquire_timeout": _wait,
    "max_waiting": lambda name, value: count(name, value, zero=True),
    "max_connecting": count,
    "connect_timeout": lambda name, value: seconds(name, value, zero=False),
    "max_idle": lambda name, value: seconds(name, value, zero=False),
    "max_lifetime": lambda name, value: seconds(name, value, zero=False),
    "max_uses": count,
    "check_after": seconds,
    "leak_after": lambda name, value: seconds(name, value, zero=False),
}
NAMES = frozenset(_READERS)


def read(name: str, value: object) -> float:
    """One setting's normalised value."""
    if name not in NAMES:
        raise TypeError(f"unknown setting {name!r}{suggest(name, NAMES)}")
    return _READERS[name](name, value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The tail of an error about a misspelt name."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
