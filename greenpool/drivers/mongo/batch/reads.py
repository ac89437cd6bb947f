"""Merges `find_one` calls by `_id` into one `find` with `$in`."""

from __future__ import annotations

import contextlib
import struct
from collections import OrderedDict
from functools import partial
from typing import Any

import bson
import pymongo
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError
from pymongo.read_preferences import _ServerMode

from greenpool.drivers.gathering import ALONE
from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch import catalog, ids, projections
from greenpool.drivers.mongo.batch.merging import Batch, Call
from greenpool.drivers.mongo.batch.projections import Projection
from greenpool.drivers.mongo.batch.seam import CodecOptions, Collection
from greenpool.drivers.mongo.batch.traffic import Traffic
from greenpool.runtime import HubContext, monotonic

Wanted = tuple[ids.Key, object]

_PLAIN_MAPPINGS = frozenset({dict, bson.SON, OrderedDict})
_NEUTRAL_IF_NONE = frozenset({"session", "collation", "hint", "sort", "max_time_ms", "let", "allow_disk_use"})
_ENVELOPE = struct.Struct("<i3si")  # a document's length, its one field's type and name, and that field's length


def find_one(here: Traffic, collection: Collection, /, filter: Any = None, *args: object, **kwargs: object) -> object:
    """The document, None, or `ALONE` for a call that cannot be merged."""
    wanted = filter.get("_id") if type(filter) in _PLAIN_MAPPINGS and len(filter) == 1 else filter
    if type(wanted) not in ids.TYPES or ((kwargs or len(args) > 1) and not _can_share(args, kwargs)):
        return ALONE
    facts = catalog.recall(collection)
    if facts is not None and not facts.is_plain:
        here.look_in_vain()
        return ALONE
    projection, comment = projections.read(args[0] if args else kwargs.get("projection")), kwargs.get("comment")
    options, preference, level = collection.codec_options, collection.read_preference, collection.read_concern.level
    key = ids.key_of(wanted, options.uuid_representation)
    # A linearizable read holds only for a query that names one document.
    if key is None or projection is None or level == "linearizable":
        return ALONE
    call: Call[Wanted] | None = Call.begin(here, collection, comment, {"filter": {"_id": wanted}, "limit": 1})
    if call is None:
        return ALONE
    call.payload = key, wanted
    size = (len(key) if isinstance(key, bytes) else 0) + (facts.document_size if facts else 0)
    likeness = (projection.name, comment, level, preference.mode and repr(preference), options.uuid_representation)
    with call:
        outcome = Reads.merge(here, likeness, call, size, collection, projection, comment)
        if outcome is ALONE:
            return call.go_alone(partial(direct.Collection.find_one, collection, filter, *args, **kwargs))
        found = [_decode(outcome, options)] if isinstance(outcome, memoryview) else []
        if call.reporter is not None:
            call.own_reply = {"cursor": {"firstBatch": found, "id": bson.Int64(0), "ns": collection.full_name}}
        return found[0] if found else None


def _can_share(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether the arguments after the filter come to a projection and a comment at most."""
    return len(args) <= 1 and all(
        name == "comment" or (name == "projection" and not args) or (value is None and name in _NEUTRAL_IF_NONE)
        for name, value in kwargs.items()
    )


def _decode(fields: memoryview, options: CodecOptions) -> object:
    """Decode a document inside another, as it is in a reply: only there do `DBRef` and a `dict` decoder apply."""
    size = len(fields) + 4
    return bson.decode(b"".join((_ENVELOPE.pack(size + 8, b"\x03d\0", size), fields, b"\0")), options)["d"]


class Reads(Batch[Wanted]):
    """Each caller gets bytes, and decodes them itself: its objects and its decoding errors are its own."""

    operation = "find"
    can_repeat = True

    def __init__(self, hub: HubContext, collection: Collection, projection: Projection, comment: str | None) -> None:
        super().__init__(hub, collection)
        self._projection, self._comment = projection, comment

    def selector(self) -> _ServerMode:
        return self.collection.read_preference

    def prepare(self) -> bool:
        facts = catalog.recall(self.collection)
        if facts is None:
            with self.deadline():
                catalog.look_up(self.collection)
        elif not facts.is_plain:
            self.dismiss()
        return facts is not None

    def send(self, calls: list[Call[Wanted]]) -> None:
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

    def _fetch(self, wanted: dict[ids.Key, object]) -> dict[ids.Key, memoryview] | None:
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

    def serve(self) -> None:
        super().serve()
        if self._sent and not self.hub.forked:
            self._renew_facts()

    def _renew_facts(self) -> None:
        """Runs when nobody waits any more."""
        facts = catalog.recall(self.collection)
        if facts is not None and not facts.is_fresh():
            facts.learned = monotonic()  # so that no other batch asks too
            with contextlib.suppress(PyMongoError), pymongo.timeout(catalog.FRESH_FOR):
                catalog.look_up(self.collection)
