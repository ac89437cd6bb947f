"""The MongoDB driver. PyMongo discovers, authenticates and speaks; greenpool counts the connections."""

import pymongo

from greenpool.drivers import seams
from greenpool.drivers.mongo.uses import NEWEST, OLDEST, USES

seams.require("PyMongo", pymongo.version, OLDEST, NEWEST, USES)
