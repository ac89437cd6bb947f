"""Tracers, mocks and the environment reach our client as they reach PyMongo's."""

import functools
from unittest import mock

import mongomock
import pymongo
import pytest
from pymongo import monitoring
from pymongo.errors import ServerSelectionTimeoutError

import greenpool
from tests.mongo.support import Commands, PlainClient

WAYS = {
    "pymongo": lambda url, **options: pymongo.MongoClient(url, **options),
    "greenpool": greenpool.MongoClient,
    "suffix": functools.partial(greenpool.MongoClient, suffix="a", max_size=3),
    "get_pool": lambda url, **options: greenpool.get_pool(url, **options).client,
}
each_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


@pytest.fixture
def register():
    yield monitoring.register
    for listeners in monitoring._LISTENERS:
        listeners.clear()


@each_way
def test_a_listener_hears_the_clients_made_after_it_was_registered(make, mongo, register):
    with make(mongo.url) as early:
        early.admin.command("ping")
        register(listener := Commands())
        early.admin.command("ping")
        assert not listener.events
    for count in (1, 2):
        with make(mongo.url) as late:
            late.admin.command("ping")
        assert len(listener.named("ping")) == count


@each_way
def test_under_mongomock_the_real_database_is_safe(make, mongo, admin, name):
    make(mongo.url)[name].things.insert_one({"real": True})
    with mongomock.patch(servers=[mongo.hosts]):
        make(mongo.url).drop_database(name)
        make(mongo.url)[name].things.insert_one({"real": False})
        assert [thing["real"] for thing in pymongo.MongoClient(mongo.url)[name].things.find()] == [False]
    assert [thing["real"] for thing in make(mongo.url)[name].things.find()] == [True]


@each_way
@pytest.mark.parametrize("autospec", [None, True])
def test_a_mock_of_pymongos_client_is_called_with_pymongos_arguments(make, autospec):
    url = "mongodb://127.0.0.1:1"
    with mock.patch("pymongo.MongoClient", autospec=autospec) as fake:
        make(url, w=2).drop_database("shop")
    fake.assert_called_once_with(url, w=2)
    fake.return_value.drop_database.assert_called_once_with("shop")


@pytest.mark.parametrize(
    "replacement", [functools.partial(greenpool.MongoClient, w=2), type("Traced", (PlainClient,), {})]
)
def test_a_replacement_that_is_no_mock_leaves_our_client_ours(replacement, mongo):
    expected = greenpool.get_pool(mongo.url, suffix="a")
    with mock.patch("pymongo.MongoClient", replacement):
        assert greenpool.get_pool(greenpool.MongoClient(mongo.url, suffix="a")) is expected


@each_way
def test_ssl_cert_file_counts_when_the_client_is_made(make, guarded, monkeypatch):
    url = f"{guarded.url}/?tls=true"
    with make(url) as client, pytest.raises(ServerSelectionTimeoutError), pymongo.timeout(0.2):
        client.admin.command("ping")
    monkeypatch.setenv("SSL_CERT_FILE", guarded.ca_file)
    with make(url) as client:
        assert client.admin.command("ping")["ok"]
