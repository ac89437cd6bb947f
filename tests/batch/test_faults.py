"""Interruptions, deadlines, lost connections, closing and forks."""

import contextlib
import random
import time
from collections import Counter

import pymongo
import pytest
from greenlet import GreenletExit, getcurrent
from pymongo.errors import (
    AutoReconnect,
    DuplicateKeyError,
    PyMongoError,
    ServerSelectionTimeoutError,
    WaitQueueTimeoutError,
)

import greenpool
from greenpool._runtime.state import OpenScope
from greenpool.drivers.mongo.batch import merging
from tests.batch.support import finds, inserts, occupied, settle, stalled, start, together
from tests.mongo.support import failing
from tests.support import Interruption, Task, Timeout, call_soon, eventually, green, pause, run_program, until_stats
from tools.servers import free_port

pytestmark = green


def new_ids(plain):
    return sorted(each["_id"] for each in plain.find({"_id": {"$gte": 50}}))


def pool_of(collection):
    return greenpool.get_pool(collection.database.client)


def within(seconds, function):
    def limited(*args):
        with pymongo.timeout(seconds):
            return function(*args)

    return limited


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("turns", range(5))
def test_a_kill_in_any_turn_harms_nobody_else(items, plain, victim, turns):
    items.find_one(1)
    reads, writes = start(items.find_one, range(3)), start(lambda n: items.insert_one({"_id": 50 + n}), range(3))
    for _ in range(turns):
        pause(0)
    errors = [tasks[victim].interrupt() for tasks in (reads, writes)]
    for number in {0, 1, 2} - {victim}:
        assert (reads[number].result()["_id"], writes[number].result().inserted_id) == (number, 50 + number)
        assert 50 + number in new_ids(plain)
    for tasks, error in zip((reads, writes), errors, strict=True):
        assert tasks[victim].join().error is error or tasks[victim].value is not None
    until_stats(pool_of(items), in_use=0, waiting=0)


def test_a_kill_in_flight_leaves_the_command_and_its_connection_alone(items, plain, admin, seen):
    with stalled(admin, plain, "insert") as entered:
        tasks = start(lambda n: items.insert_one({"_id": n}), [50, 51, 52])
        entered()
        tasks[0].interrupt(), tasks[1].interrupt()
        tasks[0].join(), tasks[1].join()
    assert tasks[2].result().inserted_id == 52
    assert (inserts(seen), pool_of(items).stats().closed) == ([3], 0)


def test_a_write_that_gave_up_in_the_queue_is_never_sent(narrow, plain, seen):
    with occupied(narrow):
        tasks = start(lambda n: narrow.insert_one({"_id": n}), [50, 51, 52])
        settle()
        error = tasks[1].interrupt()
        assert tasks[1].join().error is error
    tasks[0].result(), tasks[2].result()
    assert (new_ids(plain), inserts(seen)) == ([50, 52], [2])


def test_a_batch_that_everybody_has_left_leaves_the_queue(narrow, seen):
    with occupied(narrow):
        tasks = start(narrow.insert_one, [{}, {}])
        until_stats(pool_of(narrow), waiting=1)
        for task in tasks:
            task.interrupt()
        until_stats(pool_of(narrow), waiting=0)
    together(narrow.insert_one, [{}, {}, {}])
    assert inserts(seen) == [3]


def test_a_batch_that_everybody_has_left_frees_its_connection(narrow, plain, admin):
    with stalled(admin, plain, "find") as entered:
        tasks = start(narrow.find_one, [1, 2])
        entered()
        for task in tasks:
            task.interrupt()
        assert Task(narrow.insert_one, {"_id": 50}).result().inserted_id == 50


def test_a_socket_that_is_handed_to_a_lone_caller_ends_with_its_scope_and_no_other(narrow, monkeypatch):
    hand_over, held = merging.reservation.hand_over, []

    def end_two_scopes(heir):
        hand_over(heir)
        for scope in (OpenScope(), heir.scopes[-1]):
            heir.release_scope(scope, interrupted=False)
            held.append(len(heir.checkouts))

    monkeypatch.setattr(merging.reservation, "hand_over", end_two_scopes)
    with occupied(narrow):
        task = Task(greenpool.scope(narrow.find_one), 2)
        settle()
    assert task.result()["square"] == 4 and held == [1, 0]


def test_a_kill_just_as_a_lone_caller_is_handed_its_socket(narrow, monkeypatch):
    hand_over = merging.reservation.hand_over
    monkeypatch.setattr(merging.reservation, "hand_over", lambda heir: (task.interrupt(), hand_over(heir)))

    def outlive_it():
        with pytest.raises(Interruption):
            narrow.find_one(2)
        until_stats(pool_of(narrow), timeout=5, in_use=0, idle=1, closed=0)

    with occupied(narrow):
        task = Task(outlive_it)
        settle()
    task.result()


@pytest.mark.parametrize("command", ["find", "insert"])
def test_each_caller_keeps_its_own_deadline(items, plain, admin, seen, command):
    work = items.find_one if command == "find" else lambda n: items.insert_one({"_id": 50 + n})
    together(items.find_one, range(2))
    with stalled(admin, plain, command):
        hasty, patient = Task(within(0.7, work), 1), Task(within(60, work), 2)
        assert hasty.join().error.timeout and not patient.done
    assert patient.result()
    assert seen.named(command)[-1].command["maxTimeMS"] > 30_000
    assert (finds if command == "find" else inserts)(seen)[-1] == 2


def test_callers_with_no_deadline_are_not_given_one(items, seen):
    tasks = start(within(60, items.find_one), [1, 2]) + start(items.find_one, [3, 4, 5])
    assert [task.result()["_id"] for task in tasks] == [1, 2, 3, 4, 5]
    timed = ["maxTimeMS" in event.command for event in seen.named("find")]
    assert sorted(zip(finds(seen), timed, strict=True)) == [(2, True), (3, False)]


def test_a_deadline_that_passes_in_the_queue(connect, plain, name, seen):
    narrow = connect(maxPoolSize=1, timeoutMS=300, waitQueueTimeoutMS=100)[name].items
    within(60, narrow.find_one)(1)
    with pool_of(narrow).lease():
        within(60, narrow.find_one)(1)
        hasty = start(narrow.insert_one, [{"_id": 50}, {"_id": 51}])
        patient = start(within(60, narrow.insert_one), [{"_id": 52}, {"_id": 53}])
        assert all(isinstance(task.join().error, WaitQueueTimeoutError) for task in hasty)
    assert [task.result().inserted_id for task in patient] == new_ids(plain) == [52, 53]
    assert inserts(seen) == [2]


def test_a_late_joiner_gets_the_whole_acquire_timeout(connect, plain, name):
    narrow = connect(maxPoolSize=1, acquire_timeout=0.5)[name].items

    def waited(number):
        began = time.monotonic()
        with pytest.raises(greenpool.PoolTimeout):
            narrow.find_one(number)
        return time.monotonic() - began

    eventually(lambda: Task(narrow.find_one, 1).join().value)
    with occupied(narrow):
        tasks = start(waited, [1, 2])
        pause(0.2)
        tasks += start(waited, [3, 4])
        assert all(task.result() >= 0.49 for task in tasks)


def test_no_server():
    items = greenpool.MongoClient(port=free_port(), host="127.0.0.1", serverSelectionTimeoutMS=100, batch=True).a.b
    tasks = start(items.find_one, [1, 2]) + start(items.insert_one, [{}, {}])
    tasks += start(within(0.2, items.find_one), [1, 2])
    assert [type(task.join().error) for task in tasks] == [ServerSelectionTimeoutError] * 6


def test_a_lost_connection_is_retried_by_pymongo_alone(items, plain, admin, name, seen):
    with failing(admin, name, ["insert"], times=1, closeConnection=True):
        tasks = [task.join() for task in start(lambda n: items.insert_one({"_id": n}), [50, 1, 51])]
    assert [type(task.error) for task in tasks] == [type(None), DuplicateKeyError, type(None)]
    first, second = (event.command for event in seen.named("insert"))
    assert (first["lsid"], first["txnNumber"]) == (second["lsid"], second["txnNumber"])
    with failing(admin, name, ["find"], times=1, closeConnection=True):
        assert together(items.find_one, [50, 51]) == [{"_id": 50}, {"_id": 51}]
    assert finds(seen) == [2, 2]


def test_a_retry_after_the_write_was_applied_reports_no_duplicate(items, plain, admin, name, seen):
    how = {"writeConcernError": {"code": 91, "errmsg": "going down"}, "errorLabels": ["RetryableWriteError"]}
    with failing(admin, name, ["insert"], times=1, **how):
        together(lambda n: items.insert_one({"_id": n}), [50, 51])
    assert (inserts(seen), new_ids(plain)) == ([2, 2], [50, 51])


def test_without_retryable_writes_nothing_is_sent_twice(connect, admin, name, seen):
    with failing(admin, name, ["insert"], times=1, closeConnection=True):
        tasks = [task.join() for task in start(connect(retryWrites=False)[name].c.insert_one, [{}, {}])]
    assert ([type(task.error) for task in tasks], inserts(seen)) == ([AutoReconnect] * 2, [2])


@pytest.mark.parametrize("command", ["find", "insert"])
def test_a_sender_that_is_killed_strands_nobody(items, plain, admin, seen, command):
    together(items.find_one, [1, 2])
    senders = []
    seen.started = lambda event: (senders.append(getcurrent()), seen.events.append(event))
    with stalled(admin, plain, command) as entered:
        tasks = start(items.find_one, [1, 2]) if command == "find" else start(items.insert_one, [{}, {}])
        entered()
        call_soon(senders[0].throw, GreenletExit())
        eventually(lambda: senders[0].dead)
    errors = [type(task.join().error) for task in tasks]
    if command == "find":
        assert [task.value["_id"] for task in tasks] == [1, 2]
    else:
        assert (errors, inserts(seen)) == ([AutoReconnect] * 2, [2])


def test_a_sender_that_dies_before_it_begins_is_replaced(items, seen, monkeypatch):
    run, dying = merging.Batch._run, [None]
    monkeypatch.setattr(merging.Batch, "_run", lambda self: dying.pop() if dying else run(self))
    together(items.insert_one, [{}, {}])
    assert inserts(seen) == [2]


def test_closing_lets_a_sent_batch_finish_and_refuses_a_waiting_one(narrow, plain, admin):
    with stalled(admin, plain, "insert") as entered:
        sent = start(lambda n: narrow.insert_one({"_id": n}), [50, 51])
        entered()
        waiting = start(lambda n: narrow.insert_one({"_id": n}), [52, 53])
        settle()
        closing = Task(pool_of(narrow).close)
        waiting[0].join()
    closing.result()
    assert [task.result().inserted_id for task in sent] == new_ids(plain) == [50, 51]
    assert all(isinstance(task.join().error, greenpool.PoolClosed) for task in waiting + start(narrow.find_one, [1, 2]))


def test_a_storm_of_nested_timeouts(connect, plain, name, seen):
    items, chance, acknowledged = connect(maxPoolSize=2)[name].items, random.Random(1), []

    def work(number):
        for key in range(100 + number * 100, 130 + number * 100):
            # Half of the calls have time enough on any machine.
            outer, inner = (chance.choice([30, 30, chance.uniform(0, 0.01)]) for _ in range(2))
            deadline = chance.choice([None, None, 30, chance.uniform(0.001, 0.02)])
            with contextlib.suppress(Timeout), Timeout(outer), Timeout(inner), pymongo.timeout(deadline):
                try:
                    acknowledged.append(items.insert_one({"_id": key}).inserted_id)
                    assert items.find_one(key) == {"_id": key}
                except PyMongoError as error:
                    assert error.timeout and deadline < 30

    together(work, range(60))
    until_stats(pool_of(items), in_use=0, waiting=0)
    assert len(acknowledged) > 200 and set(acknowledged) <= set(new_ids(plain))
    commands = [event.command for event in seen.named("insert")]
    attempts = {(repr(each["lsid"]), each["txnNumber"]): each["documents"] for each in commands}
    assert max(Counter(each["_id"] for documents in attempts.values() for each in documents).values()) == 1
    assert any(inserts(seen))


def test_a_forked_child_repeats_no_write_and_strands_no_caller(mongo, plain, name):
    run_program(
        """
        import os, sys, greenpool
        from tests.batch.support import inserts, merge_openly, start, together
        from tests.mongo.support import Commands
        from tests.support import pause

        merge_openly()
        seen = Commands()
        items = greenpool.MongoClient(sys.argv[1], batch=True, event_listeners=[seen])[sys.argv[2]].forks
        for callers in (1, 3):
            for turns in range(1, 6):
                items.find_one(0)
                tasks = start(items.insert_one, [{"parent": True} for _ in range(callers)])
                pause(0)
                for _ in range(turns - 1):
                    pause(0)
                unfinished = [task for task in tasks if not task.done]
                if (child := os.fork()) == 0:
                    seen.events.clear()
                    refused = all(isinstance(task.join().error, Exception) for task in unfinished)
                    silent = not inserts(seen)
                    together(items.insert_one, [{}, {}, {}])
                    os._exit(0 if refused and silent and inserts(seen) == [3] else 1)
                assert all(task.result().acknowledged for task in tasks)
                assert os.waitpid(child, 0)[1] == 0, (callers, turns)
        assert items.count_documents({"parent": True}) == 20
        """,
        mongo.url,
        name,
    )
