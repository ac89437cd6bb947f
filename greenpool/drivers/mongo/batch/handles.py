"""The collections of a client with `batch=True`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from greenpool.drivers.gathering import ALONE
from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch import reads, traffic, writes
from greenpool.runtime import thread

Document = TypeVar("Document", bound=Mapping[str, Any])


def _merging(name: str, merge: Callable[..., object]) -> Callable[..., object]:
    """A caller with few others beside it pays only for being counted, so that is written out here."""

    @wraps(getattr(direct.Collection, name))
    def method(self: Collection[Document], *args: object, **kwargs: object) -> object:
        place = (self._database._client._greenpool_pool, self._full_name, name, thread.get_ident())
        if (here := traffic.current.get(place)) is None:
            here = traffic.current[place] = traffic.Traffic()
        try:
            here.callers += 1
            if here.callers >= traffic.FEWEST_CALLERS:
                if here.resting:
                    here.resting -= 1
                elif (outcome := merge(here, self, *args, **kwargs)) is not ALONE:
                    return outcome
            return getattr(direct.Collection, name)(self, *args, **kwargs)
        finally:
            here.callers -= 1
            if here.callers <= 0:
                traffic.current.pop(place, None)

    return method


class Collection(direct.Collection[Document]):
    """A collection whose concurrent `find_one` and `insert_one` calls are merged."""

    if not TYPE_CHECKING:
        find_one = _merging("find_one", reads.find_one)
        insert_one = _merging("insert_one", writes.insert_one)
