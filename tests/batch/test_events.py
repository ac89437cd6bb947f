"""Each merged caller hears of the command in its own greenlet, and only of its own part."""

from collections import defaultdict

import pytest
from greenlet import getcurrent
from pymongo import monitoring
from pymongo.errors import DuplicateKeyError

from greenpool.drivers.mongo.batch import events
from tests.batch.support import stalled, start
from tests.mongo.support import failing
from tests.support import eventually, green, pause

pytestmark = green

STARTED, SUCCEEDED = monitoring.CommandStartedEvent, monitoring.CommandSucceededEvent
FAILED = monitoring.CommandFailedEvent
MERGED = events.MERGED


class ByGreenlet(monitoring.CommandListener):
    def __init__(self):
        self.events = defaultdict(list)

    def started(self, event):
        if event.command_name in MERGED:
            self.events[getcurrent()].append(event)
        pause(0)  # as an exporter may

    succeeded = failed = started

    def of(self, tasks):
        """The tasks' events, which must be all that there were."""
        heard = [self.events[task.join().greenlet] for task in tasks]
        assert len(self.events) == len(tasks)
        for own in heard:
            assert [each.request_id for each in own[::2]] == [each.request_id for each in own[1::2]]
        assert len({each.request_id for own in heard for each in own}) == sum(map(len, heard)) // 2
        return heard


@pytest.fixture
def seen(merge_pairs_openly, monkeypatch):
    monkeypatch.setattr(events, "MERGED", MERGED)
    return ByGreenlet()


def kinds(heard):
    return [list(map(type, own)) for own in heard]


def test_reads(items, seen, mongo):
    heard = seen.of(start(items.find_one, [1, 2, 99]))
    assert kinds(heard) == [[STARTED, SUCCEEDED]] * 3
    assert [own[0].command["filter"] for own in heard] == [{"_id": 1}, {"_id": 2}, {"_id": 99}]
    found = [[{"_id": 1, "square": 1}], [{"_id": 2, "square": 4}], []]
    assert [own[1].reply["cursor"]["firstBatch"] for own in heard] == found
    (shared,) = {(each.operation_id, each.connection_id[1], each.database_name) for own in heard for each in own}
    assert shared[1:] == (mongo.members[0].port, items.database.name)


def test_inserts(items, seen):
    documents = [{"_id": 50}, {"_id": 1}, {}]
    heard = seen.of(tasks := start(items.insert_one, documents))
    assert kinds(heard) == [[STARTED, SUCCEEDED]] * 3 and isinstance(tasks[1].error, DuplicateKeyError)
    assert [own[0].command["documents"] for own in heard] == [[each] for each in documents]
    assert [(own[1].reply["n"], len(own[1].reply.get("writeErrors", ()))) for own in heard] == [(1, 0), (0, 1), (1, 0)]
    assert len({own[0].operation_id for own in heard}) == 1


@pytest.mark.parametrize(
    ("command", "how", "first"),
    [
        ("insert", {"closeConnection": True}, FAILED),
        (
            "insert",
            {"writeConcernError": {"code": 262, "errmsg": ""}, "errorLabels": ["RetryableWriteError"]},
            SUCCEEDED,
        ),
        ("find", {"errorCode": 2}, FAILED),
    ],
)
def test_each_attempt_has_its_events(items, seen, admin, name, command, how, first):
    with failing(admin, name, [command], times=1, **how):
        heard = seen.of(start(items.insert_one, [{}, {}]) if command == "insert" else start(items.find_one, [1, 2]))
    assert kinds(heard) == [[STARTED, first, STARTED, SUCCEEDED]] * 2


def test_a_caller_that_is_killed_in_flight_hears_of_a_failure(items, plain, admin, seen):
    with stalled(admin, plain, "insert"):
        tasks = start(items.insert_one, [{}, {}])
        eventually(lambda: len(seen.events) == 2)
        tasks[0].interrupt()
        tasks[0].join()
    assert kinds(seen.of(tasks)) == [[STARTED, FAILED], [STARTED, SUCCEEDED]]
