"""Mocks and tracers see every call that they would see on PyMongo."""

import functools
import inspect
import logging
from unittest import mock

import pytest
import wrapt
from pymongo.collection import Collection
from pymongo.cursor import Cursor
from pymongo.database import Database
from pymongo.synchronous.pool import Connection

import greenpool
from tests.direct.support import OPERATIONS, direct_commands, fill
from tests.mongo.support import PlainClient
from tests.support import run_program


def by_a_function(calls, original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        calls.append(len(args) + len(kwargs))
        return original(*args, **kwargs)

    return wrapper


def by_a_proxy(calls, original):
    def wrapper(wrapped, instance, args, kwargs):
        calls.append(len(args) + len(kwargs))
        return wrapped(*args, **kwargs)

    return wrapt.FunctionWrapper(original, wrapper)


WRAPPED = [
    *((Collection, name) for name in ("find", "find_one", "insert_one", "update_one", "aggregate")),
    *((Cursor, name) for name in ("__init__", "limit", "next", "__next__", "_refresh", "_send_message")),
    *((Connection, name) for name in ("command", "send_message", "receive_message")),
    *((PlainClient, name) for name in ("_retryable_read", "_retryable_write", "_retry_internal", "_run_operation")),
    (Cursor, "_run_with_conn"),
]


@pytest.fixture
def items(mongo, admin, name):
    fill(admin[name].items)
    return greenpool.MongoClient(mongo.url)[name].items


@pytest.mark.parametrize("wrap", [by_a_function, by_a_proxy])
def test_a_wrapper_is_called_as_often_as_on_pymongo(admin, name, items, wrap):
    def calls_seen(collection, owner, method):
        calls, caller = [], inspect.currentframe()

        class Own(list):
            def append(self, item):  # monitors use connections too
                if any(frame is caller for frame in frames()):
                    calls.append(item)

        with mock.patch.object(owner, method, wrap(Own(), getattr(owner, method))):
            for operation in OPERATIONS.values():
                operation(collection)
        return calls

    def frames():
        frame = inspect.currentframe()
        while frame := frame.f_back:
            yield frame

    for owner, method in WRAPPED:
        theirs = calls_seen(admin[name].items, owner, method)
        ours = calls_seen(items, owner, method)
        assert theirs
        assert ours == theirs if owner is Collection else len(ours) == len(theirs), method
    with direct_commands() as direct:
        items.find_one()
    assert direct == ["find"]


def test_a_mock_gives_its_own_result(items):
    with mock.patch("pymongo.collection.Collection.find_one", return_value="mocked") as find_one:
        assert items.find_one({"n": 1}, sort=[]) == items.find_one({"n": 1}) == "mocked"
    find_one.assert_called_with({"n": 1})
    with mock.patch.object(items, "find") as find:
        find.return_value.limit.return_value = ["mocked"]
        assert items.find_one() == "mocked"
    with mock.patch.object(Database, "get_collection", return_value="mocked"):
        assert items.database.get_collection("any") == "mocked"


def test_a_subclass_keeps_its_overrides_and_takes_the_direct_path(items):
    for base in (Collection, type(items)):

        class Odd(base):
            def find(self, filter=None, *args, **kwargs):
                return super().find({"n": {"$mod": [2, 1]}}, *args, **kwargs)

        with direct_commands() as direct:
            assert Odd(items.database, "items").find_one()["n"] == 1
            Odd(items.database, "items").delete_one({"n": -1})
        assert direct == ["find", "delete"]


def test_collections_look_like_pymongos(items):
    database, client = items.database, items.database.client
    made = [database["items"], database.get_collection("items"), items.with_options(), database.with_options().items]
    made += [client.get_database(database.name).items, client.get_default_database(database.name).items]
    assert {type(each) for each in [*made, items.sub, database.create_collection("new")]} == {type(items)}
    assert made == [Collection(database, "items")] * len(made)
    assert repr(items) == repr(Collection(Database(client, database.name), "items"))
    assert inspect.signature(items.find_one) == inspect.signature(Collection(database, "items").find_one)


@pytest.mark.parametrize("logger", ["pymongo.command", "pymongo.serverSelection"])
def test_debug_logs_are_written(items, caplog, logger):
    items.find_one()
    with caplog.at_level(logging.DEBUG, logger):
        items.find_one()
    assert sum("succeeded" in record.getMessage() and "find" in record.getMessage() for record in caplog.records) == 1


def test_a_release_that_was_not_verified_goes_the_ordinary_way(mongo, name):
    run_program(
        """
        import sys, pymongo
        pymongo.version = pymongo.version + "1"
        import greenpool
        items = greenpool.MongoClient(sys.argv[1])[sys.argv[2]].items
        items.insert_one({"_id": 1})
        assert items.find_one() == {"_id": 1} and type(items) is pymongo.collection.Collection
        assert "greenpool.drivers.mongo.direct.attempt" not in sys.modules
        """,
        mongo.url,
        name,
    )
