"""What is known about the collections whose reads were merged lately."""

from collections import OrderedDict
from dataclasses import dataclass

from pymongo.errors import OperationFailure

from greenpool.drivers.mongo.batch.context import pool_of
from greenpool.drivers.mongo.batch.events import Fields
from greenpool.drivers.mongo.batch.merging import LARGEST_CALL, LENIENT
from greenpool.drivers.mongo.batch.seam import Collection
from greenpool.multiplex import LOCK
from greenpool.runtime import monotonic, records

FRESH_FOR = 10.0
MOST_COLLECTIONS = 10_000


@dataclass(slots=True)
class Facts:
    is_plain: bool  # as `_is_plain` says
    learned: float
    document_size: int = 0  # the mean in the last reply

    def is_fresh(self) -> bool:
        return monotonic() - self.learned < FRESH_FOR


class Catalog(OrderedDict[tuple[str, str], Facts]):
    """By key and full name, the newest last."""


def _name(collection: Collection) -> tuple[str, str]:
    return pool_of(collection).key, collection.full_name


def recall(collection: Collection) -> Facts | None:
    """Old facts still serve if they let reads merge, because every reply is checked. Others deserve a new look."""
    facts = records(Catalog).get(_name(collection))
    if facts is None or (facts.is_plain and facts.document_size <= LARGEST_CALL // 2) or facts.is_fresh():
        return facts
    return None


def note(collection: Collection, is_plain: bool) -> None:
    name, known = _name(collection), records(Catalog)
    with LOCK:
        earlier = known.pop(name, None)
        known[name] = Facts(is_plain, monotonic(), min(earlier.document_size, LARGEST_CALL // 2) if earlier else 0)
        if len(known) > MOST_COLLECTIONS:
            known.popitem(last=False)


def look_up(collection: Collection) -> None:
    """Ask a server that the reads could go to: `list_collections()` would insist on the primary."""
    try:
        reply = collection.database.command(
            "listCollections",
            filter={"name": collection.name},
            read_preference=collection.read_preference,
            codec_options=LENIENT,
        )
    except OperationFailure as error:
        if error.timeout:
            raise
        note(collection, is_plain=False)  # this user may not ask
    else:
        found = reply["cursor"]["firstBatch"]
        note(collection, all(map(_is_plain, found)))


def _is_plain(listed: Fields) -> bool:
    # In a clustered collection the server answers `$in` by scanning from the least id to the greatest.
    return listed["type"] == "collection" and not {"collation", "clusteredIndex"} & set(listed["options"])
