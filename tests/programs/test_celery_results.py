"""The pooled Redis result backend between real workers and real callers."""

import contextlib
import json

import pytest
import redis

from greenpool.frameworks import pools
from tests.programs.support import Broker
from tests.support import Task, eventually, run_program
from tests.twins.celery_support import PATIENT_RETRIES, Side
from tests.twins.redis_support import outcome_of
from tools.servers import HOST, Redis, Sentinel, wait_until
from tools.workers import CeleryWorker

APP = "tests.programs.apps.results"


class Fleet:
    """A gevent worker of 200 for each contender, started when first needed."""

    def __init__(self, stack):
        self.stack, self.workers = stack, {}
        self.broker = stack.enter_context(contextlib.closing(Broker(stack.enter_context(Redis()))))
        self.results = stack.enter_context(Redis())
        self.admin = stack.enter_context(redis.Redis.from_url(self.results.url))

    def env(self, contender):
        return {"CONTENDER": contender, "REDIS_URL": self.broker.url, "RESULTS_URL": self.results.url}

    def worker(self, contender):
        if contender not in self.workers:
            worker = CeleryWorker(APP, "--pool=gevent", "--concurrency=200", env=self.env(contender))
            self.workers[contender] = self.stack.enter_context(worker)
        return self.workers[contender]

    def call(self, source, contender="greenpool", runtime="gevent"):
        """What `source` prints, in a process that has the app."""
        self.worker(contender)
        prelude = f"""
        import json, os
        os.environ.update({self.env(contender)})
        from celery import chord, group
        from {APP} import *
        from tests.support import Task, eventually, run_all
        """
        return json.loads(run_program(prelude + source, runtime=runtime))

    def connects(self):
        return self.admin.info("stats")["total_connections_received"]

    def stored(self, ids):
        return self.admin.exists(*(f"celery-task-meta-{each}" for each in ids))


@pytest.fixture(scope="module")
def fleet():
    with contextlib.ExitStack() as stack:
        yield Fleet(stack)


def test_a_worker_stores_1000_results_with_at_most_50_connects(fleet):
    def connects(contender, tasks):
        before = fleet.connects()
        ids = [fleet.broker.send("echo", number, queue=contender) for number in range(tasks)]
        fleet.worker(contender)
        wait_until(lambda: fleet.stored(ids) == tasks, "the results")
        return fleet.connects() - before

    assert connects("plain", 100) >= 100
    assert 0 < connects("greenpool", 1000) <= 50
    pools = fleet.broker.inspect(fleet.worker("greenpool"))["pools"]
    assert pools[f"{fleet.results.url}/0"]["created"] > 0


@pytest.mark.parametrize("runtime", ["gevent", "eventlet"])
def test_300_greenlets_each_get_their_own_result_on_at_most_40_sockets(fleet, runtime):
    source = """
        results = {}

        def call(number):
            results[number] = when_told.delay(signal) if number % 3 == 0 else echo.delay(number)
            return results[number].get(timeout=60)

        signal = f"go-{os.getpid()}"
        callers = [Task(call, number) for number in range(300)]
        eventually(lambda: board.get(f"started:{signal}") == b"100" and len(results) == 300, timeout=60)
        board.set(signal, 1)
        assert [each.result(60) for each in callers] == [n if n % 3 else signal for n in range(300)]
        import greenpool.frameworks
        print(sum(pool.stats().created for pool in greenpool.frameworks.pools()))
    """
    fleet.worker("greenpool")
    before = fleet.connects()
    assert 2 <= fleet.call(source, runtime=runtime) <= fleet.connects() - before <= 40


CANVAS = """
        def outcome(result):
            try:
                return result.get(timeout=60)
            except Exception as error:
                return type(error).__name__

        numbers = [echo.s(number) for number in range(20)]
        forgotten, broken = echo.delay("soon gone"), chord([echo.s(1), fail.s()], total.s()).delay()
        print(json.dumps([
            outcome(group(numbers).delay()),
            outcome(chord(numbers, total.s()).delay()),
            eventually(lambda: broken.ready() and type(broken.result).__name__),
            outcome((echo.s([1, 2]) | total.s() | group(echo.s(), echo.s())).delay()),
            outcome(chord([chord(numbers, total.s()), echo.s(10)], total.s()).delay()),
            outcome((fail.s() | echo.s()).delay()),
            outcome(relay.delay("relayed")),
            [outcome(forgotten), forgotten.forget(), forgotten.state],
        ]), flush=True)
        if CONTENDER == "plain":
            os._exit(0)  # its results print errors as a gevent process exits
"""


@pytest.mark.parametrize("runtime", ["gevent", "threads"])
def test_groups_chords_and_chains_end_as_they_do_without_greenpool(fleet, runtime):
    expected = [list(range(20)), 190, "ChordError", [3, 3], 200, "KeyError", "relayed", ["soon gone", None, "PENDING"]]
    assert fleet.call(CANVAS, "plain", runtime) == fleet.call(CANVAS, "greenpool", runtime) == expected


@pytest.mark.parametrize("fork", ["os.fork", "fork_without_hooks"], ids=["with hooks", "without hooks"])
@pytest.mark.parametrize("runtime", ["gevent", "threads"])
def test_after_a_fork_parent_and_child_each_hear_results_on_their_own_sockets(fleet, runtime, fork):
    source = f"""
        from tests.support import fork_without_hooks
        signal = f"go-{{os.getpid()}}"
        assert echo.delay(0).get(timeout=60) == 0
        inherited, own = when_told.delay(signal), app.backend.client.client_id()
        channel = app.backend.get_key_for_task(inherited.id)
        subscribers = lambda: app.backend.client.pubsub_numsub(channel)[0][1]
        eventually(subscribers)
        if (child := {fork}()) == 0:
            works = app.backend.client.client_id() != own and inherited.get(timeout=60) == signal
            os._exit(0 if works else 1)
        eventually(lambda: subscribers() == 2)
        board.set(signal, 1)
        print(json.dumps([inherited.get(timeout=60) == signal, os.waitpid(child, 0)[1], echo.delay(2).get(timeout=60)]))
    """
    assert fleet.call(source, runtime=runtime) == [True, 0, 2]


@pytest.mark.parametrize(("contender", "sockets"), [("plain", 1), ("greenpool", 2)])
def test_an_unpatched_child_that_goes_on_for_its_parent_runs_the_callbacks(fleet, contender, sockets):
    """In plain Celery it reads from its parent's socket."""
    source = """
        signal, called, consumer = f"go-{os.getpid()}", [], app.backend.result_consumer
        (result := when_told.delay(signal)).then(lambda done: called.append(done.result))
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        consumer.drain_events(timeout=0.01)
        channel = app.backend.get_key_for_task(result.id)
        eventually(lambda: app.backend.client.pubsub_numsub(channel)[0][1] == %d)
        board.set(signal, 1)
        eventually(lambda: consumer.drain_events(timeout=0.1) or called)
        print(json.dumps(called == [signal]))
    """
    assert fleet.call(source % sockets, contender, "threads") is True


def test_a_worker_stores_results_again_after_a_restart_of_redis(fleet):
    fleet.worker("greenpool")
    for _ in range(2):
        ids = [fleet.broker.send("echo", number, queue="greenpool") for number in range(50)]
        wait_until(lambda ids=ids: fleet.stored(ids) == 50, "the results")
        fleet.results.stop()
        fleet.results.start()


@pytest.mark.parametrize("pooled", [False, True], ids=["plain", "greenpool"])
def test_a_wait_follows_a_sentinels_failover(pooled):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(Redis("--repl-diskless-sync-delay", "0"))
        replica = Redis("--replicaof", HOST, str(primary.port))
        replica.arguments += ("--dir", str(replica.folder))
        copy = stack.enter_context(redis.Redis(HOST, stack.enter_context(replica).port))
        eventually(lambda: copy.info("replication")["master_link_status"] == "up")
        sentinel = stack.enter_context(Sentinel(primary))
        watcher = stack.enter_context(redis.Redis(HOST, sentinel.port))
        options = {"result_backend_transport_options": {"master_name": "shop", **PATIENT_RETRIES}}
        side = stack.enter_context(
            contextlib.closing(Side(primary, pooled, f"sentinel://{sentinel.address}", **options))
        )

        waiter = side.waiting_for(result := side.task.delay())
        eventually(lambda: watcher.sentinel_slaves("shop") and outcome_of(watcher.sentinel_failover, "shop") is True)
        eventually(lambda: watcher.sentinel_get_master_addr_by_name("shop", return_responses=True)[1] != primary.port)
        primary.stop()
        # Plain Celery misses a result that is stored between its look for one and its new subscription.
        eventually(lambda: outcome_of(copy.pubsub_channels) == [side.app.backend.get_key_for_task(result.id)])
        eventually(lambda: outcome_of(Task(lambda: side.app.backend.store_result(result.id, 7, "SUCCESS")).result) == 7)
        assert (waiter.result(), copy.exists(f"celery-task-meta-{result.id}")) == (7, 1)
        assert any(pool.stats().created for pool in pools()) is pooled


def test_tasks_are_sent_and_awaited_where_no_thread_can_start(fleet):
    """As in an atexit hook on Python 3.12."""
    source = """
        from greenpool.runtime import current_hub

        def refuse(work):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        app.backend.client.ping()
        current_hub().runtime.spawn = refuse
        late = when_told.delay(signal := f"go-{os.getpid()}")
        print(json.dumps(late.get(timeout=60, on_interval=lambda: board.set(signal, 1)) == signal))
    """
    assert fleet.call(source, runtime="threads") is True


def test_an_app_without_redis_needs_no_redis_py():
    run_program(
        """
        import sys
        sys.modules["redis"] = None
        from celery import Celery
        from greenpool.adapters.celery import install

        app = Celery(broker="memory://", backend="cache+memory://")
        install(app, max_size=5)
        app.backend.store_result("id", 7, "SUCCESS")
        assert app.AsyncResult("id").get() == 7
        """,
        runtime="threads",
    )
