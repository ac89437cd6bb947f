"""One real worker for each of Celery's pools. Its tests run in order, and the last one stops it."""

import contextlib
import signal
import uuid

import pytest

from tests.programs.support import Broker
from tools.servers import Redis, wait_until
from tools.workers import CeleryWorker

CONCURRENCY = {"gevent": 4, "eventlet": 4, "prefork": 2, "threads": 4, "solo": 1}
LINES = "tests.programs.apps.tasks.Line"
SUBSCRIPTIONS = "greenpool.adapters.celery.results.subscriber"

# What each pool does to a running task. The rest Celery ignores.
INTERRUPTIONS = {
    "gevent": ["hard limit", "revoke"],
    "eventlet": ["revoke"],
    "prefork": ["soft limit", "swallowed soft limit", "hard limit", "revoke"],
}


class Rig:
    def __init__(self, pool, worker, broker):
        self.pool, self.worker, self.broker = pool, worker, broker
        self.width = CONCURRENCY[pool]
        self.notices = worker.stderr if pool == "eventlet" else ""  # it announces its own deprecation on import

    def fill(self, task="plain"):
        """Run as many tasks at once as the worker can, so that every pooled connection is used."""
        texts = [f"{group}-{number}" for group in [uuid.uuid4().hex] for number in range(self.width)]
        results = [self.broker.result(each) for each in [self.broker.send(task, text, self.width) for text in texts]]
        assert [result["echo"] for result in results] == texts
        return results

    def inspect(self):
        report = self.broker.inspect(self.worker)
        report["pools"].pop(SUBSCRIPTIONS, None)  # a retry stays subscribed to its own result until it is collected
        return report

    def until_nothing_is_in_use(self):
        def is_idle():
            report = self.inspect()
            assert LINES in report["pools"]
            busy = [each for each in report["pools"].values() if each["in_use"] or each["leases"] or each["waiting"]]
            return not busy and not report["not_covered"]

        wait_until(is_idle, "every lease to return", timeout=20)

    def interrupt(self, how):
        if how == "revoke":
            task = self.broker.send("stall")
            wait_until(lambda: self.broker.board.get(f"stalled:{task}"), "the task to start")
            self.broker.app.control.revoke(task, terminate=True)
            assert self.broker.outcome(task)["status"] == "REVOKED"
        elif how == "swallowed soft limit":
            assert self.broker.run("stall", True, soft_time_limit=0.5) == "swallowed"
        elif how == "soft limit":
            outcome = self.broker.outcome(self.broker.send("stall", soft_time_limit=0.5))
            assert outcome["result"]["exc_type"] == "SoftTimeLimitExceeded"
        else:
            outcome = self.broker.outcome(self.broker.send("stall", time_limit=0.5))
            assert outcome["result"]["exc_type"] == "TimeLimitExceeded"


@pytest.fixture(scope="module", params=CONCURRENCY)
def rig(request, mongo):
    pool = request.param
    with Redis() as redis, contextlib.closing(Broker(redis)) as broker:
        env = {"MONGODB_URI": mongo.url, "REDIS_URL": redis.url, "NAME": f"celery_{pool}"}
        options = ("--pool", pool, "--concurrency", str(CONCURRENCY[pool]))
        with CeleryWorker("tests.programs.apps.tasks", *options, env=env) as worker:
            yield Rig(pool, worker, broker)


@pytest.mark.parametrize("task", ["plain", "custom", "shared"])
def test_each_task_keeps_one_connection_and_returns_it(rig, task):
    results = rig.fill(task)
    for kind in ("mongo", "line"):
        assert all(first == last for first, last in (result[kind] for result in results))
        assert len({result[kind][0] for result in results}) == rig.width
    rig.until_nothing_is_in_use()


def test_later_tasks_reuse_the_connections(rig):
    first, second = rig.fill(), rig.fill()
    for kind in ("mongo", "line"):
        assert {result[kind][0] for result in first} == {result[kind][0] for result in second}


def test_inspect_covers_every_process_that_ran_a_task(rig):
    pids = {str(result["pid"]) for result in rig.fill()}
    report = rig.broker.inspect(rig.worker)
    assert set(report["processes"]) == pids | {str(rig.worker.process.pid)}
    assert report["pools"][LINES]["open"] == rig.width
    assert report["not_covered"] == []


def test_a_task_that_raises_leaves_no_reply_for_the_next(rig):
    assert rig.broker.outcome(rig.broker.send("fail"))["result"]["exc_type"] == "KeyError"
    rig.until_nothing_is_in_use()
    rig.fill()


def test_a_retry_gets_its_own_reply(rig):
    rig.broker.send("retry")
    wait_until(lambda: rig.broker.board.get("retried"), "the retry")
    assert rig.broker.board.get("retried") == b"second"
    rig.until_nothing_is_in_use()
    rig.fill()


def test_apply_leaves_the_callers_lease_alone(rig):
    result = rig.broker.run("outer")
    assert len(set(result["ids"])) == 1
    assert result["leases"] == 1
    rig.until_nothing_is_in_use()


def test_limits_and_revoking_leave_no_reply_for_the_next(rig):
    for how in INTERRUPTIONS.get(rig.pool, ()):
        rig.interrupt(how)
        rig.until_nothing_is_in_use()
        rig.fill()
    if rig.pool not in INTERRUPTIONS:
        # These pools let a task run past its limits.
        assert rig.broker.run("plain", "past-limits", 1, time_limit=0.001)["echo"] == "past-limits"
        rig.until_nothing_is_in_use()


def test_a_warm_stop_lets_a_task_finish_and_then_drains(rig, admin):
    board = rig.broker.board
    rig.fill()
    rig.until_nothing_is_in_use()
    board.delete("open at exit")
    task = rig.broker.send("finish_when_told")
    wait_until(lambda: board.get("running"), "the task to start")
    if rig.pool != "solo":  # which answers only between tasks
        assert sum(figures["leases"] for figures in rig.inspect()["pools"].values()) == 1
    rig.worker.send(signal.SIGTERM)
    wait_until(lambda: "Warm shutdown" in rig.worker.log, "the signal to arrive")
    board.set("finish", 1)
    assert rig.broker.result(task) is True
    assert rig.worker.wait() == 0
    assert board.lrange("open at exit", 0, -1) == [b"0"] * (rig.width if rig.pool == "prefork" else 1)
    assert admin[f"celery_{rig.pool}"].farewells.count_documents({}) == 1
    assert rig.worker.stderr == rig.notices
    assert "can lend to" not in rig.worker.log
