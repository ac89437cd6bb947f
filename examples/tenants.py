"""A key for each of 200 tenants, under one cap of 30 connections."""

from gevent import monkey

monkey.patch_all()

import os

import gevent
from pymongo.database import Database

import greenpool

greenpool.configure(max_connections=30)


def database_of(tenant: str) -> Database:
    # Cheap enough for every request. No tenant can take more than 5 of the 30.
    client = greenpool.MongoClient(os.environ["MONGODB_URI"], suffix=tenant, maxPoolSize=5)
    return client[f"shop_{tenant}"]


def count_orders(tenant: str) -> int:
    return database_of(tenant).orders.count_documents({})


requests = [gevent.spawn(count_orders, f"tenant{number % 200}") for number in range(600)]
gevent.joinall(requests, raise_error=True)
pools = greenpool.stats().values()
print(f"{len(requests)} requests of {len(pools)} tenants; {sum(pool.open for pool in pools)} connections are open")
