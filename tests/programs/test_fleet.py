import contextlib
import signal

from tests.programs.support import MONITORS, counting_connections
from tools.servers import wait_until
from tools.workers import CeleryWorker

TASKS, WORKERS, CONCURRENCY, MAX_SIZE = 5000, 3, 12, 4


def kill_with_tasks_in_hand(worker):
    """While it is not fetching: Redis loses a message whose reader dies between taking it and noting it."""

    def in_hand():
        log = worker.log
        return log.count("] received") - log.count("] succeeded")

    held = []

    def is_full_and_still():
        held.append((in_hand(), len(worker.log)))
        return held[-1][0] > CONCURRENCY and held[-25:] == held[-1:] * 25

    wait_until(is_full_and_still, "the worker to fill up")
    worker.stop()


def test_a_fleet_loses_no_write_and_stays_within_its_limits(worker_env, broker, admin, name):
    writes = admin[name].writes
    options = ("--pool=gevent", f"--concurrency={CONCURRENCY}", "--prefetch-multiplier=2")
    env = {**worker_env, "MAX_SIZE": MAX_SIZE}

    def send(numbers):
        for number in numbers:
            broker.send("write", number)

    with contextlib.ExitStack() as stack:
        fleet = [CeleryWorker("tests.programs.apps.fleet", *options, env=env) for _ in range(WORKERS)]
        stopped, killed, _ = map(stack.enter_context, fleet)
        counts = stack.enter_context(counting_connections(admin, name))
        send(range(1500))
        wait_until(lambda: len(writes.distinct("worker")) == WORKERS, "every worker to write")
        stopped.send(signal.SIGTERM)
        send(range(1500, 3000))
        (killed.folder / "stall").touch()
        send(range(3000, TASKS))
        kill_with_tasks_in_hand(killed)
        assert (stopped.wait(60), stopped.stderr) == (0, "")
        wait_until(lambda: writes.estimated_document_count() == TASKS, "every write", timeout=80)
    assert sorted(writes.distinct("_id")) == list(range(TASKS))
    assert MAX_SIZE + MONITORS < max(counts) <= WORKERS * (MAX_SIZE + MONITORS)
