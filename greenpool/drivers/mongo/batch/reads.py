"""Merges `find_one` calls by `_id` into one `find` with `$in`."""

from __future__ import annotations

import contextlib
import struct
from typing import Any, TypeVar, cast

import bson
import pymongo
from bson.codec_options import CodecOptions
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError
from pymongo.synchronous.collection import Collection

from greenpool.drivers.mongo.batch import catalog, ids, projections
from greenpool.drivers.mongo.batch.merging import ALONE, Batch, Call, new_call
from greenpool.drivers.mongo.batch.projections import Projection
from greenpool.drivers.mongo.batch.traffic import Traffic
from greenpool.runtime import monotonic

Document = TypeVar("Document", bound="Any")

_NEUTRAL_IF_NONE = frozenset({"session", "collation", "hint", "sort", "max_time_ms", "let", "allow_disk_use"})
_ENVELOPE = struct.Struct("<i3si")  # a document's length, its one field's type and name, and that field's length


def find_one(
    traffic: Traffic,
    collection: Collection[Document],
    wanted: Any,
    filter: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Document | None:
    projection = projections.read(args[0] if args else kwargs.get("projection"))
    facts = catalog.recall(collection)
    options, preference, level = collection.codec_options, collection.read_preference, collection.read_concern.level
    key = ids.key_of(wanted, options.uuid_representation)
    if (
        key is None
        or projection is None
        or (facts is not None and not facts.is_plain)
        or level == "linearizable"  # it holds only for a query that names one document
        or (call := new_call(collection, comment := kwargs.get("comment"))) is None
    ):
        return Collection.find_one(collection, filter, *args, **kwargs)
    call.payload = key, wanted
    size = (len(key) if isinstance(key, bytes) else 0) + (facts.document_size if facts else 0)
    likeness = (projection.name, comment, level, preference.mode and repr(preference), options.uuid_representation)
    outcome = Reads.merge(traffic, likeness, call, size, collection, projection, comment)
    if outcome is ALONE:
        return call.go_alone(Collection.find_one, collection, filter, *args, **kwargs)
    return None if outcome is None else cast(Document, _decode(outcome, options))


def can_share(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments after the filter come to a projection and a comment at most."""
    return len(args) <= 1 and all(
        name == "comment" or (name == "projection" and not args) or (value is None and name in _NEUTRAL_IF_NONE)
        for name, value in kwargs.items()
    )


def _decode(fields: memoryview, options: CodecOptions[Any]) -> Any:
    """Decode a document inside another, as it is in a reply: only there do `DBRef` and a `dict` decoder apply."""
    size = len(fields) + 4
    return bson.decode(b"".join((_ENVELOPE.pack(size + 8, b"\x03d\0", size), fields, b"\0")), options)["d"]


class Reads(Batch):
    """Each caller gets bytes, and decodes them itself: its objects and its decoding errors are its own."""

    operation = "find"
    can_repeat = True

    def __init__(
        self, traffic: Traffic, likeness: object, collection: Any, projection: Projection, comment: str | None
    ) -> None:
        super().__init__(traffic, likeness, collection)
        self._projection, self._comment = projection, comment

    def selector(self) -> Any:
        return self.collection.read_preference

    def prepare(self) -> bool:
        facts = catalog.recall(self.collection)
        if facts is None:
            with self.deadline():
                catalog.look_up(self.collection)
        elif not facts.is_plain:
            self.dismiss()
        return facts is not None

    def send(self, calls: list[Call]) -> None:
        while calls and (found := self._fetch(dict(call.payload for call in calls))) is not None:
            # Had the collection been given a collation since we looked, "A" would match the "a" that
            # another caller asked for. So a string is missing only if no string at all was found.
            doubtful = None
            for call in calls:
                key = call.payload[0]
                fields = found.get(key)
                if fields is None and ids.is_text(key):
                    doubtful = any(map(ids.is_text, found)) if doubtful is None else doubtful
                    if doubtful:
                        continue
                self.answer(call, fields)
            calls = list(self.calls)

    def _fetch(self, wanted: dict[ids.Key, Any]) -> dict[ids.Key, memoryview] | None:
        """Each document's fields, by key. None if the callers must find out for themselves."""
        query, most = {"_id": {"$in": list(wanted.values())}}, len(wanted) + 1
        # Not `find` with raw documents: PyMongo would miss an error's labels and topology version.
        cursor = self.collection.find_raw_batches(
            query, self._projection.fields, limit=most, batch_size=most, comment=self._comment
        )
        try:
            replies = list(cursor)
        except OperationFailure:
            return None  # one document or one shard may be the cause
        except ConnectionFailure:
            if cursor.retrieved:
                return None  # PyMongo retries a find_one, but not a getMore
            raise
        found: dict[ids.Key, memoryview] = {}
        hides_id = self._projection.hides_id
        for reply in replies:
            view = memoryview(reply)
            for key, start, id_end, end in ids.documents_in(reply):
                if key is None or key in found or key not in wanted:
                    catalog.note(self.collection, is_plain=False)
                    return None
                found[key] = view[id_end if hides_id else start : end]
        if found and (facts := catalog.recall(self.collection)):
            facts.document_size = sum(map(len, replies)) // len(found)
        return found

    def follow_up(self) -> None:
        facts = catalog.recall(self.collection)
        if facts is not None and not facts.is_fresh():
            facts.learned = monotonic()  # so that no other batch asks too
            with contextlib.suppress(PyMongoError), pymongo.timeout(catalog.FRESH_FOR):
                catalog.look_up(self.collection)
