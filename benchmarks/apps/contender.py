"""The one shared client of a benchmark's application. CONTENDER is "pymongo", "greenpool" or "batch"."""

import os

CONTENDER = os.environ["CONTENDER"]
IS_OURS = CONTENDER != "pymongo"

if IS_OURS:
    from greenpool import MongoClient
else:
    from pymongo import MongoClient

client = MongoClient(os.environ["MONGODB_URI"], connect=False, **({"batch": True} if CONTENDER == "batch" else {}))
