"""The collections of a client with `batch=True`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from greenpool.drivers.gathering import ALONE
from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.batch import reads, traffic, writes
from greenpool.drivers.mongo.batch.context import pool_of
from greenpool.runtime import records

Document = TypeVar("Document", bound=Mapping[str, Any])


def _merging(name: str, merge: Callable[..., object]) -> Callable[..., object]:
    """A caller with few others beside it pays only for being counted, so that is written out here."""
    attribute = f"_traffic_of_{name}"

    @wraps(getattr(direct.Collection, name))
    def method(self: Collection[Document], *args: object, **kwargs: object) -> object:
        if (here := self.__dict__.get(attribute)) is None:
            place = (pool_of(self), self.full_name, name)
            here = self.__dict__[attribute] = records(traffic.AllTraffic).setdefault(place, traffic.Traffic())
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
            if not here.callers:
                here.resting = 0

    return method


class Collection(direct.Collection[Document]):
    """A collection whose concurrent `find_one` and `insert_one` calls are merged."""

    if not TYPE_CHECKING:
        find_one = _merging("find_one", reads.find_one)
        insert_one = _merging("insert_one", writes.insert_one)
