"""Runs pytest under gevent in PyMongo's source folder, with the chosen client in the place of PyMongo's."""

import os
import sys
from types import SimpleNamespace

from tools.runtimes import patch

patch("gevent")

import pymongo.mongo_client
import pytest

import greenpool
from greenpool.drivers.mongo import direct
from greenpool.drivers.mongo.server_pool import ServerPool
from tools.conformance.common import PYTEST_OPTIONS, confine_to

CLIENT = sys.argv[1]


class MongoClient(greenpool.MongoClient):
    """The tests count on clients that share nothing, and that `close()` closes."""

    def __new__(cls, *args, **options):
        return object.__new__(BarePool if "_monitor_class" in options else cls)

    def __init__(self, *args, **options):
        super().__init__(*args, persistent=False, batch=CLIENT == "batching", **options)


class BarePool(MongoClient):
    """The pool specification's tests drive one server's pool by hand, through PyMongo's private names."""

    def __init__(self, *args, _monitor_class, **options):
        super().__init__(*args, **options)
        self._driver.config.template._topology_settings._monitor_class = _monitor_class
        view = self._get_topology()
        (server,) = view._deployment.servers.values()
        pool = view._pools.pool_for(server)
        by_hand = SimpleNamespace(checkout=pool.checkout, checkin=pool.checkin)
        by_hand.ready, by_hand.reset, by_hand.close = server.ready, server.reset, server.close
        servers = {server.address: SimpleNamespace(pool=by_hand)}
        self._by_hand = SimpleNamespace(_description=view._description, _servers=servers, open=lambda: None)

    _topology = property(lambda self: self._by_hand)


class DirectCount:
    """A pytest plug-in that puts in the report how many of each test's commands took the direct path."""

    def __init__(self):
        from greenpool.drivers.mongo.direct.exchange import Exchange

        self.count, converse = 0, Exchange._converse

        def counted(*args):
            self.count += 1
            return converse(*args)

        Exchange._converse = counted

    def pytest_runtest_teardown(self, item):
        item.user_properties.append(("direct", self.count))
        self.count = 0


def show_pymongos_counts():
    """The unified runner reads these to wait for `minPoolSize`, and to count the connections in use."""
    ServerPool.conns = property(lambda self: [slot.client for slot in self.queue.idle], lambda self, value: None)
    ServerPool.active_sockets = property(
        lambda self: sum(slot.checkout is not None for slot in self.queue.slots), lambda self, value: None
    )


OWN_SERVER = os.environ["DB_IP"], int(os.environ["DB_PORT"])
confine_to(OWN_SERVER)
pymongo.MongoClient.HOST, pymongo.MongoClient.PORT = OWN_SERVER  # some tests name no server
if CLIENT != "pymongo":
    pymongo.MongoClient = pymongo.mongo_client.MongoClient = pymongo.synchronous.mongo_client.MongoClient = MongoClient
    show_pymongos_counts()
plugins = [DirectCount()] if pymongo.version in direct.VERIFIED else []
sys.exit(pytest.main([*PYTEST_OPTIONS, *sys.argv[2:]], plugins))
