"""Pairs documents with the ids that were asked for, by the server's equality and without decoding them."""

import struct
import uuid
from collections.abc import Iterator
from datetime import datetime

from bson import Binary, Int64, ObjectId, encode
from bson.binary import ALL_UUID_REPRESENTATIONS
from bson.codec_options import CodecOptions

TYPES = frozenset({ObjectId, str, int, Int64, bytes, Binary, uuid.UUID, datetime})
"""Immutable, and equal on the server exactly when their keys are. A subclass, such as `bool`, is not among them."""

_STRING, _BINARY, _OBJECT_ID, _DATE = 0x02, 0x05, 0x07, 0x09
_INT32 = struct.Struct("<i")
_NUMBERS = {0x01: struct.Struct("<d"), 0x10: _INT32, 0x12: struct.Struct("<q")}
_FIXED_SIZES = {_OBJECT_ID: 12, _DATE: 8}
_NAME = b"_id\0"
# With no fallback encoder, which would turn an integer that is too large into something else.
_OPTIONS: dict[int, CodecOptions[dict[str, object]]] = {
    each: CodecOptions(uuid_representation=each) for each in ALL_UUID_REPRESENTATIONS
}

Key = bytes | float
"""A number, since numbers of all types compare by value, or else the encoded `_id` field."""


def key_of(wanted: object, uuid_representation: int) -> Key | None:
    """None for an id that cannot be encoded as it is."""
    try:
        encoded = encode({"_id": wanted}, False, _OPTIONS[uuid_representation])
    except (OverflowError, ValueError):
        return None
    return wanted if isinstance(wanted, int) else encoded[_INT32.size : -1]


def is_text(key: Key) -> bool:
    return isinstance(key, bytes) and key[0] == _STRING


def documents_in(reply: bytes) -> Iterator[tuple[Key | None, int, int, int]]:
    """Each document's key, if it has one of those above, and where its fields start, its `_id` ends, and it ends."""
    end = 0
    while end < len(reply):
        start, value = end + _INT32.size, end + _INT32.size + 1 + len(_NAME)
        end += _INT32.unpack_from(reply, end)[0]
        kind = reply[start] if reply[start + 1 : value] == _NAME and value < end else None
        if kind in _NUMBERS:
            number = _NUMBERS[kind]
            yield number.unpack_from(reply, value)[0], start, value + number.size, end
            continue
        if kind in _FIXED_SIZES:
            id_end = value + _FIXED_SIZES[kind]
        elif kind in (_STRING, _BINARY):
            id_end = value + _INT32.size + _INT32.unpack_from(reply, value)[0] + (kind == _BINARY)
        else:
            yield None, start, start, end
            continue
        yield reply[start:id_end], start, id_end, end
