"""Runs pytest under gevent in PyMongo's source folder, with the chosen client in the place of PyMongo's."""

import os
import socket
import sys
from types import SimpleNamespace

from tools.runtimes import patch

patch("gevent")

import pymongo.mongo_client
import pytest

import greenpool

CLIENT = sys.argv[1]


def confine_to_own_server():
    """Some of the tests name other hosts. They fail on both clients, and so are left out of the comparison."""
    own, resolve = (os.environ["DB_IP"], int(os.environ["DB_PORT"])), socket.getaddrinfo

    def getaddrinfo(host, port=None, *args, **kwargs):
        if (host, port) != own:
            raise socket.gaierror(socket.EAI_NONAME, "not the conformance run's own server")
        return resolve(host, port, *args, **kwargs)

    socket.getaddrinfo = socket.gethostbyname = getaddrinfo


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


confine_to_own_server()
if CLIENT != "pymongo":
    pymongo.MongoClient = pymongo.mongo_client.MongoClient = pymongo.synchronous.mongo_client.MongoClient = MongoClient
options = ["-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider", "--timeout", "120", "-W", "ignore"]
sys.exit(pytest.main([*options, "--tb=short", *sys.argv[2:]]))
