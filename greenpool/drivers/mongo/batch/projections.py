"""The projections that merged reads can share."""

import functools
from typing import NamedTuple

import bson
from bson.errors import BSONError

_LONGEST_REMEMBERED = 4096


class Projection(NamedTuple):
    name: bytes  # equal for equal projections
    fields: dict[str, object] | None  # what to ask the server for, which always includes `_id`
    hides_id: bool


_EVERYTHING = Projection(b"", None, False)


def read(given: object) -> Projection | None:
    """None unless it only includes, excludes or slices fields. PyMongo finds the fault in a bad one."""
    if given is None:
        return _EVERYTHING
    if isinstance(given, list | tuple | set | frozenset) and all(type(field) is str for field in given):
        given = dict.fromkeys(given, 1)
    if not isinstance(given, dict):
        return None
    try:
        name = bson.encode(given)
    except (BSONError, OverflowError, ValueError):
        return None
    return _remembered(name) if len(name) <= _LONGEST_REMEMBERED else _parse(name)


def _parse(name: bytes) -> Projection | None:
    try:
        fields = bson.decode(name)
    except BSONError:
        return None
    shows_id = fields.get("_id", True)
    if not isinstance(shows_id, int) or not all(_is_simple(*each) for each in fields.items()):
        return None
    if not shows_id:
        del fields["_id"]
    return Projection(name, fields or None, not shows_id)


_remembered = functools.lru_cache(256)(_parse)


def _is_simple(path: str, rule: object) -> bool:
    if "$" in path or path.startswith("_id."):
        return False
    if isinstance(rule, dict) and list(rule) == ["$slice"]:
        bounds = rule["$slice"]
        return all(isinstance(bound, int) for bound in (bounds if isinstance(bounds, list) else [bounds]))
    return isinstance(rule, int)
