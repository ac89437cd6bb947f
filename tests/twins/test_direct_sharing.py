"""What an operation shares with the rest of the program: its cursor's session, and its handles."""

import pickle
from unittest import mock

import pytest
from pymongo.errors import InvalidOperation
from pymongo.synchronous.cursor import Cursor

import greenpool
from tests.direct.support import Events, fill, outcome
from tests.mongo.support import PlainClient

both = pytest.mark.parametrize("make_client", [PlainClient, greenpool.MongoClient], ids=["pymongo", "greenpool"])


class Meddler(Events):
    """Runs a step in the middle of an operation, where another greenlet could."""

    def __init__(self):
        super().__init__()
        self.at_checkout, self.at_failure, self.sent = [], [], []

    def started(self, event):
        self.sent.append(event.command_name)

    def connection_checked_out(self, event):
        if self.at_checkout:
            self.at_checkout.pop()()

    def failed(self, event):
        if self.at_failure:
            self.at_failure.pop()()


@pytest.fixture
def meddler():
    return Meddler()


@pytest.fixture
def items(make_client, mongo, name, meddler):
    with make_client(mongo.url, appname=name, event_listeners=[meddler]) as client:
        fill(client[name].items)
        yield client[name].items


@both
@pytest.mark.parametrize(("read", "command"), [(0, "find"), (2, "getMore")])
def test_a_cursor_that_is_closed_while_it_waits_for_a_connection_sends_nothing(items, meddler, read, command):
    cursor = items.find(batch_size=2)
    for _ in range(read):
        next(cursor)
    meddler.at_checkout.append(cursor.close)
    with pytest.raises(InvalidOperation, match="ended session"):
        next(cursor)
    assert command not in meddler.sent


@both
def test_a_retry_does_not_take_back_the_session_of_a_closed_cursor(items, meddler, admin, name):
    cursor = items.find()
    meddler.at_failure.append(cursor.close)
    fault = {"failCommands": ["find"], "errorCode": 7, "appName": name}
    admin.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fault)
    with pytest.raises(InvalidOperation, match="ended session"):
        next(cursor)
    assert meddler.sent.count("find") == 1


@both
def test_find_one_reads_a_mocked_cursor(items):
    with mock.patch.object(Cursor, "__iter__", return_value=iter([{"is": "mocked"}])):
        assert items.find_one({"n": 1}) == {"is": "mocked"}


@both
def test_the_classes_of_handles_work_with_a_plain_client(items, admin, name):
    database = type(items.database)(admin, name)
    assert database.with_options().items.find_one(1) == {"_id": 1, "n": 1}
    assert type(items)(admin[name], "items").find_one(1) == {"_id": 1, "n": 1}


@both
def test_a_handle_can_be_patched_but_not_pickled(items):
    with mock.patch.object(type(items), "find_one", autospec=True, return_value="mocked") as find_one:
        assert items.with_options().find_one(1) == "mocked"
    find_one.assert_called_once_with(items, 1)
    assert outcome(pickle.dumps, items)[:2] == ("raised", TypeError)


def test_a_client_that_a_mock_returns_keeps_its_own_server(mongo, name):
    for_tests = greenpool.MongoClient(mongo.url, appname=name)
    pool = greenpool.get_pool(for_tests)
    with mock.patch("pymongo.MongoClient", return_value=for_tests):
        assert greenpool.MongoClient(mongo.url, appname="production") is for_tests
    assert greenpool.get_pool(for_tests) is pool


def test_a_replacement_that_redirects_our_client_is_obeyed_and_our_keywords_are_kept(mongo, name):
    expected = greenpool.get_pool(greenpool.MongoClient(mongo.url, appname=name, suffix="a", max_size=3))
    with mock.patch("pymongo.MongoClient", lambda *_, **__: greenpool.MongoClient(mongo.url, appname=name)):
        client = greenpool.MongoClient(mongo.url, appname="production", suffix="a", max_size=3)
    assert greenpool.get_pool(client) is expected
