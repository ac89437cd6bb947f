"""Celery's delivery guarantees on a Redis broker, with a real worker whose acknowledgements are pooled."""

import json

import pytest

from tools.servers import wait_until
from tools.workers import CeleryWorker


def worker(broker, contender, pool, **transport):
    urls = dict.fromkeys(("REDIS_URL", "RESULTS_URL"), broker.url)
    env = {**urls, "CONTENDER": contender, "QUEUE": "celery", "TRANSPORT": json.dumps(transport)}
    return CeleryWorker("tests.programs.apps.results", f"--pool={pool}", "--concurrency=200", env=env)


def starts(broker, *signals):
    return [int(broker.board.get(f"started:{signal}") or 0) for signal in signals]


@pytest.mark.parametrize(
    ("contender", "pool"), [("plain", "gevent"), ("greenpool", "gevent"), ("greenpool", "eventlet")]
)
def test_a_killed_worker_loses_no_late_task_and_repeats_no_other(broker, contender, pool):
    signals, board = ("finished", "late", "early"), broker.board
    board.set("finished", 1)
    with worker(broker, contender, pool, max_connections=1000):
        for _ in range(20):
            broker.send("when_told", "finished")
            broker.send("when_told_once", "early")
        late = [broker.send("when_told", "late") for _ in range(20)]
        wait_until(lambda: starts(broker, *signals) == [20] * 3 and board.hlen("unacked") == 20, "the tasks to start")
    assert {json.loads(each)[0]["headers"]["id"] for each in board.hvals("unacked")} == set(late)

    board.mset(dict.fromkeys(signals, 1))
    board.delete("unacked_mutex")
    with broker.app.connection(transport_options={"visibility_timeout": 0}) as connection:
        connection.default_channel.qos.restore_visible(num=100)  # as any worker does once that timeout has passed
    with worker(broker, contender, pool, max_connections=1000):
        assert [broker.result(task) for task in late] == ["late"] * 20
        wait_until(lambda: not board.exists("unacked", "unacked_index", "celery"), "the acknowledgements")
    assert starts(broker, *signals) == [20, 40, 20]


def test_a_burst_of_acknowledgements_needs_no_room_in_kombus_pool(broker):
    with worker(broker, "greenpool", "gevent", max_connections=5) as started:
        tasks = [broker.send("when_told", "burst") for _ in range(100)]
        wait_until(lambda: starts(broker, "burst") == [100], "the tasks to start")
        broker.board.set("burst", 1)
        assert [broker.result(task) for task in tasks] == ["burst"] * 100
        wait_until(lambda: not broker.board.exists("unacked", "unacked_index"), "the acknowledgements", 20)
        assert any("acks" in name and each["created"] for name, each in broker.inspect(started)["pools"].items())
        assert "Traceback" not in started.log
