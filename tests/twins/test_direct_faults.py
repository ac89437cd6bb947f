"""After a failed first attempt, PyMongo's errors, labels, retries and transaction numbers."""

import time

import bson
import pymongo
import pytest
from pymongo import errors

from tests.direct.recorder import command_in
from tests.direct.support import COMMANDS, OPERATIONS, twins  # noqa: F401
from tests.mongo.support import failing

OVERLOADED = {"errorCode": 462, "errorLabels": ["RetryableError", "SystemOverloadedError"]}
FAULTS = {
    "a lost connection": {"closeConnection": True},
    "a former primary": {"errorCode": 10107},
    "a shutdown that wrote nothing": {"errorCode": 91, "errorLabels": ["RetryableWriteError", "NoWritesPerformed"]},
    "a bad value": {"errorCode": 2},
    "the server's time limit": {"errorCode": 50},
    "a missing cursor": {"errorCode": 43},
    "a call to authenticate": {"errorCode": 391},
    "an overload": OVERLOADED,
    "a write concern to retry": {
        "writeConcernError": {"code": 262, "errmsg": "later"},
        "errorLabels": ["RetryableWriteError"],
    },
    "a write concern's timeout": {"writeConcernError": {"code": 64, "errmsg": "late", "errInfo": {"wtimeout": True}}},
}
SOME = ["find_one", "getMore", "insert_one", "find_one_and_update", "aggregate"]


@pytest.fixture
def under(admin, name, monkeypatch):
    monkeypatch.setattr("pymongo.helpers_shared._RetryPolicy.backoff", lambda *args: 0)

    def make_step(operation, times, **how):
        def step(items):
            with failing(admin, name, ["getMore"] if operation == "getMore" else COMMANDS, times, **how):
                return OPERATIONS[operation](items)

        return step

    return make_step


@pytest.mark.parametrize("listens", [False, True])
def test_each_fault_once_and_twice(twins, under, listens):  # noqa: F811
    steps = [
        under(operation, times, **how)
        for how in FAULTS.values()
        for operation, times in [*((each, 1) for each in SOME), ("find", 2), ("update_one", 2), ("delete_one", 1)]
    ]
    shown, direct = twins.compare([*steps, lambda items: list(items.find())], listens=listens)
    assert len(direct) > len(steps)
    first, retry = map(command_in, shown[SOME.index("insert_one")][1])
    assert (first["lsid"], first["txnNumber"]) == (retry["lsid"], retry["txnNumber"])


@pytest.mark.parametrize("options", [{"retryReads": False, "retryWrites": False}, {"timeoutMS": 30_000}])
def test_no_retries_or_as_many_as_time_allows(twins, under, options):  # noqa: F811
    steps = [under(each, 3, **how) for how in ({"closeConnection": True}, OVERLOADED) for each in SOME]
    shown, _ = twins.compare(steps, **options)
    assert len(shown[0][1]) == (4 if "timeoutMS" in options else 1)


def test_a_server_that_goes_away(twins):  # noqa: F811
    def without_a_server(operation):
        def step(items):
            twins.recorder.close()
            try:
                OPERATIONS[operation](items)
            except errors.PyMongoError as error:
                return isinstance(error, errors.ConnectionFailure), error.has_error_label("RetryableWriteError")

        return step

    shown, _ = twins.compare([without_a_server("insert_one")], serverSelectionTimeoutMS=1000)
    assert shown[0][0] == ("returned", (tuple, "(True, True)"))


def test_replies_that_are_late_split_or_spoilt(twins, monkeypatch):  # noqa: F811
    monkeypatch.setattr("greenpool.drivers.mongo.direct.wire._POLL_TIMEOUT", 0.01)

    def through(pass_on, operation="update_one", limit=None):
        def step(items):
            usual, twins.recorder.pass_on = twins.recorder.pass_on, pass_on
            try:
                with pymongo.timeout(limit):
                    return OPERATIONS[operation](items)
            finally:
                twins.recorder.pass_on = usual

        return step

    def split_at(place):
        def pass_on(client, reply):
            client.sendall(reply[:place])
            time.sleep(0.03)
            client.sendall(reply[place:])

        return pass_on

    def with_byte(place, value):
        return lambda client, reply: client.sendall(reply[:place] + value(reply[place]) + reply[place + 1 :])

    def cut_short(client, reply):
        client.sendall(reply[:30])
        raise EOFError

    steps = [
        *(through(split_at(place), each) for place in (0, 3, 16, 21, 40) for each in ("find_one", "update_one")),
        *(through(with_byte(place, lambda old: bytes([old ^ 4])), "find_one") for place in (8, 12, 16, 20, 21)),
        through(with_byte(25, lambda old: b"\x77"), "find_one"),
        through(cut_short),
        OPERATIONS["find_one"],
        through(lambda client, reply: None, "find_one", limit=0.5),
        OPERATIONS["find_one"],
    ]
    shown, direct = twins.compare(steps)
    assert len(direct) == len(steps)
    assert [outcome[1] for outcome, _, _ in shown if outcome[0] == "raised"] == [
        *[errors.ProtocolError] * 5,
        bson.InvalidBSON,
        errors.AutoReconnect,
        errors.NetworkTimeout,
    ]


def test_a_socket_timeout_that_is_longer_than_the_first_wait(twins):  # noqa: F811
    def silent(items):
        twins.recorder.pass_on = lambda client, reply: None
        return items.find_one()

    shown, _ = twins.compare([silent], socketTimeoutMS=600, retryReads=False)
    assert shown[0][0][1] is errors.NetworkTimeout
