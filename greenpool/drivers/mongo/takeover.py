"""`patch_pymongo()`: puts greenpool's client under the names by which libraries import PyMongo's."""

import pymongo
import pymongo.mongo_client

from greenpool.drivers.mongo.client import MongoClient


def take_over() -> None:
    # `pymongo.synchronous` keeps the real class: PyMongo checks its arguments against that one.
    for module in (pymongo, pymongo.mongo_client):
        vars(module)["MongoClient"] = MongoClient
