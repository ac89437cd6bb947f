import io
import threading

import pytest

import greenpool
from greenpool import Pool, PoolTimeout
from tests.support import Holding, Task, eventually, green, lease_once, until_stats


@pytest.fixture
def listen():
    added = []

    def add(listener):
        added.append(listener)
        greenpool.add_listener(listener)

    yield add
    for listener in added:
        greenpool.remove_listener(listener)


def kinds(events):
    return sorted(event.kind for event in events)


def test_a_connections_life_is_told_in_events(factory, listen):
    listen((events := []).append)
    pool = Pool(factory, max_size=1)
    holding = Holding(pool)
    with pytest.raises(PoolTimeout):
        lease_once(pool, timeout=0.01)
    holding.finish()
    pool.close()
    eventually(lambda: kinds(events) == ["checkout", "close", "connect", "release", "timeout"])
    by_kind = {event.kind: event for event in events}
    assert {(event.key, event.name) for event in events} == {(pool.key, pool.name)}
    assert by_kind["close"].reason == "pool_closed"
    assert 0.009 < by_kind["timeout"].seconds < by_kind["close"].seconds
    assert by_kind["release"].seconds > 0.009


def test_a_close_gives_its_reason(factory, listen):
    reasons = []
    listen(lambda event: event.kind == "close" and reasons.append(event.reason))
    pool = Pool(factory, max_idle=0.05)
    with pytest.raises(KeyError), pool.lease():
        raise KeyError
    eventually(lambda: reasons == ["broken"])
    with pool.lease():
        pool.clear()
    eventually(lambda: reasons == ["broken", "stale"])
    lease_once(pool)
    eventually(lambda: reasons == ["broken", "stale", "idle"])


def test_a_dead_holders_release_is_told(factory, listen):
    listen((events := []).append)
    pool = Pool(factory)
    Task(pool.current).result()
    eventually(lambda: "release" in kinds(events))


def test_a_failing_listener_harms_nobody_and_is_logged_once(factory, listen, caplog):
    listen(lambda event: 1 / 0)
    listen((events := []).append)
    pool = Pool(factory, max_size=1)
    assert lease_once(pool) is lease_once(pool)
    assert kinds(events).count("release") == 2
    eventually(lambda: caplog.text.count("a listener failed") == 1)


def test_a_listener_may_use_a_pool_and_be_removed(factory, listen):
    audit, pool, written = Pool(factory), Pool(factory), []

    def write(event):
        if event.kind == "checkout":
            written.append(lease_once(audit))

    listen(write)
    lease_once(pool)
    greenpool.remove_listener(write)
    lease_once(pool)
    assert len(written) == 1


@green
@pytest.mark.parametrize("kind", ["checkout", "release"])
def test_a_throw_into_a_listener_reaches_the_caller_and_loses_no_slot(factory, listen, kind):
    pool, inside = Pool(factory, max_size=1), threading.Event()
    listen(lambda event: event.kind == kind and (inside.set(), threading.Event().wait(20)))
    task = Task(lease_once, pool)
    inside.wait(20)
    thrown = task.interrupt(KeyError())
    assert task.join().error is thrown
    until_stats(pool, in_use=0)


def export_orders(pool, held, go_on):
    with pool.lease():
        held.set()
        wait_for_disk(go_on)


def wait_for_disk(go_on):
    go_on.wait(20)


def test_a_timeout_and_the_report_name_the_longest_holder_and_the_last_failure(factory):
    pool = greenpool.get_pool(factory, suffix="a\nb", max_size=2)
    held, go_on = threading.Event(), threading.Event()
    task = Task(export_orders, pool, held, go_on)
    held.wait(20)
    factory.failures.append(refusal := ConnectionRefusedError("password=hunter2"))
    with pytest.raises(ConnectionRefusedError):
        lease_once(pool)
    pool.resize(1)
    with pytest.raises(PoolTimeout) as caught:
        lease_once(pool, timeout=0.05)
    greenpool.report(printed := io.StringIO())
    go_on.set()
    task.result()

    assert caught.value.__cause__ is refusal
    assert "1 open, 1 in use, 0 connecting, 0 waiting" in str(caught.value)
    place = f"now at {__file__}:{wait_for_disk.__code__.co_firstlineno + 1} in wait_for_disk"
    assert place in str(caught.value)
    heading, row = printed.getvalue().splitlines()
    assert heading.split() == ["pool", "open", "idle", "in_use", "waiting", "timeouts"]
    assert row.split()[:6] == [pool.name, "1", "0", "1", "0", "1"]
    assert place in row
    assert "ConnectionRefusedError" in row
    assert "hunter2" not in row
