"""A shorter way through PyMongo for an operation's first attempt."""

from typing import TYPE_CHECKING

import pymongo

# It stands in for PyMongo's own layers, so any other release keeps them. docs/conformance.md says how to add one.
VERIFIED = ("4.20.1", "4.20.2", "4.20.3")

if TYPE_CHECKING or pymongo.version in VERIFIED:
    from greenpool.drivers.mongo.direct.client import Client, Collection
else:
    from greenpool.drivers.mongo.direct.handles import Client, Collection

__all__ = ["VERIFIED", "Client", "Collection"]
