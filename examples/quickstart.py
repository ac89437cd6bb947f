from gevent import monkey

monkey.patch_all()

import os

import gevent

from greenpool import MongoClient  # was: from pymongo import MongoClient

client = MongoClient(os.environ["MONGODB_URI"], maxPoolSize=20)
lookups = [gevent.spawn(client.shop.orders.find_one, {"_id": number}) for number in range(1000)]
gevent.joinall(lookups, raise_error=True)
print(f"{len(lookups)} greenlets took turns on at most 20 connections")
