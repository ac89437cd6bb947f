"""Runs one scenario on PyMongo's client and on ours, and keeps all that each showed."""

import contextlib
import re
from collections.abc import Mapping
from itertools import zip_longest
from unittest import mock

import pytest
from greenlet import getcurrent
from pymongo import monitoring

import greenpool
from greenpool.drivers.mongo.direct.exchange import Exchange
from tests.direct.recorder import Recorder
from tests.mongo.support import PlainClient
from tools.servers import HOST

_VARYING = {"$clusterTime", "operationTime", "opTime", "electionId", "lsid", "getMore", "cursors", "id", "maxTimeMS"}
_VARYING |= {"topologyVersion", "afterClusterTime", "postBatchResumeToken", "cursorsKilled"}

OPERATIONS = {
    "find_one": lambda items: items.find_one({"n": 1}),
    "find": lambda items: list(items.find().sort("n").limit(5)),
    "getMore": lambda items: list(items.find({}, batch_size=4)),
    "insert_one": lambda items: items.insert_one({"_id": "new"}),
    "update_one": lambda items: items.update_one({"n": 1}, {"$inc": {"count": 1}}),
    "replace_one": lambda items: items.replace_one({"n": 2}, {"n": 2, "is": "replaced"}),
    "delete_one": lambda items: items.delete_one({"_id": "new"}),
    "find_one_and_update": lambda items: items.find_one_and_update({"n": 3}, {"$inc": {"count": 1}}),
    "count_documents": lambda items: items.count_documents({}),
    "aggregate": lambda items: list(items.aggregate([{"$sort": {"n": -1}}], batchSize=4)),
}
COMMANDS = ["find", "getMore", "insert", "update", "delete", "findAndModify", "aggregate"]


def fill(items):
    items.delete_many({})
    items.insert_many({"_id": number, "n": number} for number in range(6))


@contextlib.contextmanager
def direct_commands():
    """The names of the commands that take the direct path."""
    names, converse = [], Exchange._converse

    def counted(self, command, *rest):
        names.append(next(iter(command)))
        return converse(self, command, *rest)

    with mock.patch.object(Exchange, "_converse", counted):
        yield names


def shape(value):
    """Equal for values of equal types, with their fields in equal order."""
    if isinstance(value, Mapping):
        return type(value), [(name, name in _VARYING or shape(each)) for name, each in value.items()]
    if isinstance(value, list):
        return [shape(each) for each in value]
    if hasattr(value, "acknowledged"):
        return type(value), value.acknowledged and shape(getattr(value, "raw_result", None) or value.inserted_id)
    return type(value), re.sub(r"(?<=127.0.0.1:)\d+", "", repr(value))


def outcome(operation, *args):
    try:
        return "returned", shape(operation(*args))
    except Exception as error:
        text = re.sub(r"\d+", "", str(error).partition(", full error")[0])
        labels = sorted(getattr(error, "_error_labels", ()))
        return "raised", type(error), text, labels, shape(getattr(error, "details", None)), type(error.__cause__)


class Events(monitoring.CommandListener, monitoring.ConnectionPoolListener):
    """Commands, checkouts and clearings of the pool, as the calling greenlet hears of them."""

    def __init__(self):
        self.seen, self._greenlet, self._operations = [], getcurrent(), {}

    def _note(self, event, document):
        if getcurrent() is not self._greenlet and event.command_name == "killCursors":
            return
        operation = self._operations.setdefault(event.operation_id, len(self._operations))
        here = getcurrent() is self._greenlet
        self.seen.append((type(event), event.command_name, event.database_name, operation, here, shape(document)))

    def started(self, event):
        self._note(event, event.command)

    def succeeded(self, event):
        self._note(event, event.reply)

    def failed(self, event):
        self._note(event, event.failure)

    def _count(self, event):
        if getcurrent() is self._greenlet or isinstance(event, monitoring.PoolClearedEvent):
            self.seen.append(type(event))

    def _ignore(self, event):
        pass

    connection_check_out_started = connection_checked_out = connection_checked_in = pool_cleared = _count
    connection_check_out_failed = _count
    pool_created = pool_ready = pool_closed = connection_created = connection_ready = connection_closed = _ignore


class Twins:
    def __init__(self, mongo, admin, name):
        self._port, self._name, self.plain = mongo.members[0].port, name, admin[name].items

    def watch(self, make_client, steps, listens=False, recorder=None, **options):
        """For each step, its outcome, its messages and its events."""
        fill(self.plain)
        events, shown = Events(), []
        options = {"replicaSet": None if options.get("directConnection") else "rs", **options}
        options |= {"appname": self._name, "serverMonitoringMode": "poll", "event_listeners": [events] * listens}
        options = {option: value for option, value in options.items() if value is not None}
        with (
            contextlib.closing(Recorder(self._port)) as self.recorder,
            make_client(f"mongodb://{HOST}:{self.recorder.port}", **options) as client,
        ):
            client.admin.command("ping")
            self.recorder.take()
            for step in steps:
                events.seen = []
                shown.append((outcome(step, client[self._name].items), self.recorder.take(), list(events.seen)))
        return shown

    def compare(self, steps, **options):
        """Returns what each step showed, and the names of the commands that took the direct path."""
        theirs = self.watch(PlainClient, steps, **options)
        with direct_commands() as direct:
            ours = self.watch(
                lambda url, **rest: greenpool.MongoClient(url, persistent=False, **rest), steps, **options
            )
        for number, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            for our_part, their_part in zip(our, their, strict=True):
                for mine, other in zip_longest(our_part, their_part):
                    assert mine == other, f"step {number}:\n{mine!r:.2000}\n{other!r:.2000}"
        return ours, direct


@pytest.fixture
def twins(mongo, admin, name, monkeypatch):
    # After an error that makes it look at a server again, PyMongo would otherwise wait half a second.
    monkeypatch.setattr("pymongo.common.MIN_HEARTBEAT_INTERVAL", 0.005)
    return Twins(mongo, admin, name)
