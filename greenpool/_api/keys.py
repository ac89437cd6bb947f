"""Keys: digests of normalised options, from which no secret can be read or guessed."""

from __future__ import annotations

import copy
import enum
import hashlib
import itertools
import json
import math
import os
import re
import sys
import types
import weakref
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any, TypeVar, cast
from uuid import UUID

from greenpool._runtime.native import LOCK

T = TypeVar("T")

# Without it, a password could be found by hashing guesses. A forked child keeps it, and so its keys.
_SALT = os.urandom(32)

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_BY_REPR = (str, int, float, bytes, enum.Enum, PurePath, Decimal, UUID, datetime, date, time, timedelta)
_CHANGED = object()
_BARE_SUFFIX = re.compile(r"[A-Za-z_][\w.\-]*", re.ASCII)


class Token:
    """Stands in a key for an object that counts by `==`, for as long as some pool has that key."""

    _numbers = itertools.count()

    def __init__(self, value: object) -> None:
        self.value = value
        self.number = next(self._numbers)
        self.attributes: object = None  # of an object that can change, as they were

    def stands_for(self, value: object) -> bool:
        """Once its object has changed, its pools may have connections of either state, and match nothing."""
        if type(self.value) is type(value) and self.attributes != getattr(self.value, "__dict__", None):
            self.attributes = _CHANGED
        return type(self.value) is type(value) and self.attributes is not _CHANGED and self.value == value


class Tokens:
    """The objects that keys stand for."""

    def __init__(self) -> None:
        self.by_identity: tuple[type, ...] = ()
        self._hashable: weakref.WeakValueDictionary[object, Token] = weakref.WeakValueDictionary()
        self._unhashable: weakref.WeakSet[Token] = weakref.WeakSet()
        self._passed_before: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def find(self, value: object) -> tuple[Token, bool]:
        """The token for `value`, and whether there was one already."""
        new = Token(value)
        with LOCK:
            try:
                place = id(value) if isinstance(value, self.by_identity) else (type(value), value)
                token = self._hashable.setdefault(place, new)
            except TypeError:
                new.attributes = snapshot(getattr(value, "__dict__", None))
                token = next((each for each in self._unhashable if each.stands_for(value)), new)
                self._unhashable.add(token)
        return token, token is not new

    def is_lasting(self, value: object) -> bool:
        """Whether it is a value, such as an ObjectId, has a name in a module, or has outlived an earlier call."""
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            value = value.__self__
            if isinstance(value, types.ModuleType):
                return True
        elif type(value).__eq__ is not object.__eq__:
            return True
        found: object = sys.modules.get(getattr(value, "__module__", None) or "")
        for part in str(getattr(value, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        if found is value or self._passed_before.get(id(value)) is value:
            return True
        if type(value).__weakrefoffset__:
            self._passed_before[id(value)] = value
        return False


class Fingerprint:
    """The digest of a value, and the tokens that must live for an equal value to give it again."""

    def __init__(self, value: object, known: Tokens) -> None:
        self._known = known
        self.tokens: list[Token] = []
        # False if the value holds an object that may have been made for this one call.
        self.repeatable = True
        text = self._describe(value)
        self.digest = hashlib.blake2b(text.encode(), key=_SALT, digest_size=16).hexdigest()

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in SCALARS:
            return ascii(value)
        if isinstance(value, Mapping):
            pairs = sorted(f"{self._describe(key)}:{self._describe(item)}" for key, item in value.items())
            return "{" + ",".join(pairs) + "}"
        if isinstance(value, list | tuple):
            return f"{kind.__qualname__}[{','.join(map(self._describe, value))}]"
        if isinstance(value, set | frozenset):
            return f"set[{','.join(sorted(map(self._describe, value)))}]"
        for base in _BY_REPR:
            # The base's repr: a subclass of str that wraps a secret may well mask its own.
            if isinstance(value, base):
                return f"{kind.__module__}.{kind.__qualname__}({base.__repr__(value)!a})"
        return f"#{self._token(value).number}"

    def _token(self, value: object) -> Token:
        token, known = self._known.find(value)
        if token not in self.tokens:
            self.tokens.append(token)
            if not known and not self._known.is_lasting(value):
                self.repeatable = False
        return token


def snapshot(value: T) -> T:
    """A copy of the containers in `value`, so that what a key was made from cannot change under it."""
    if isinstance(value, types.MappingProxyType):
        return cast(T, types.MappingProxyType(snapshot(dict(value))))
    if isinstance(value, Mapping):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple | set):
        parts = list(value)
    else:
        return value
    try:
        return copy.deepcopy(value, {id(part): snapshot(part) for part in parts})
    except (TypeError, copy.Error):
        return value  # it holds something that cannot be copied, such as a lock


class Suffix:
    """A suffix as it shows in a key and in a name. Quoting keeps users' text from passing for anything else."""

    def __init__(self, value: object, known: Tokens) -> None:
        self.fingerprint: Fingerprint | None = None
        if value is None:
            self.in_key = self.in_name = ""
        elif isinstance(value, str):
            text = str.__str__(value)
            self.in_key = self.in_name = "#" + (text if _BARE_SUFFIX.fullmatch(text) else json.dumps(text))
        elif isinstance(value, int | float) and not isinstance(value, bool):
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError("suffix must be a finite number")
            self.in_key = self.in_name = "#" + json.dumps(value)
        elif isinstance(value, Mapping):
            # Its values are options, which may be secret.
            self.fingerprint = Fingerprint(value, known)
            self.in_name = "#" + json.dumps(sorted(map(str, value)), separators=(",", ":"))
            self.in_key = self.in_name + self.fingerprint.digest
        else:
            raise TypeError(f"suffix must be a string, a number or a mapping, not {type(value).__name__}")
