"""How a worker starts, forks and reports, and an ordinary application moved over."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs.support import MONITORS, counting_connections
from tests.support import run_program
from tools.servers import wait_until
from tools.workers import ROOT, CeleryWorker

TASKS = "tests.programs.apps.tasks"


@pytest.mark.parametrize(
    ("runtime", "arguments", "setting"),
    [("gevent", ["-Pgevent"], "prefork"), ("gevent", [], "gevent"), ("eventlet", ["-Peventlet"], "prefork")],
)
def test_an_unpatched_green_worker_exits_and_names_the_cure(worker_env, runtime, arguments, setting):
    worker = CeleryWorker(TASKS, *arguments, env={**worker_env, "POOL_SETTING": setting})
    with pytest.raises(RuntimeError, match=f"PatchError: .*--pool={runtime}"), worker:
        pass


def test_concurrency_far_above_the_leases_is_warned_of_once(worker_env, broker):
    with CeleryWorker(TASKS, "--pool=gevent", "--concurrency=100", env=worker_env) as worker:
        assert "can lend to" not in worker.log
        broker.run("plain", "one", 1)
        wait_until(lambda: "can lend to 4 tasks at a time, and this worker runs 100" in worker.log, "the warning")
        # A countdown runs on the same timer as the look that warns, which has had two more turns by then.
        broker.run("plain", "two", 1, countdown=2.2)
        assert worker.log.count("can lend to") == 1


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_inspect_command_reports_children_and_names_one_that_is_silent(worker_env, broker, start_method):
    env = {**worker_env, "START_METHOD": start_method}
    with CeleryWorker(TASKS, "--concurrency=2", env=env) as worker:
        tasks = [broker.send("plain", f"both-{number}", 2) for number in range(2)]
        stopped, running = (broker.result(task)["pid"] for task in tasks)
        os.kill(stopped, signal.SIGSTOP)
        command = [sys.executable, "-m", "celery", "--app", TASKS, "inspect", "greenpool", "--json"]
        command += ["--destination", worker.name, "--timeout", "20"]
        output = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **env})
    report = json.loads(output)[worker.name]
    assert report["not_covered"] == [stopped]
    lines = report["processes"][str(running)][f"{TASKS}.Line"]
    assert (lines["open"], lines["in_use"]) == (1, 0)


def test_a_client_in_use_at_the_fork_works_in_children_and_parent(worker_env, broker, admin, name):
    options = ("--concurrency=2", "--max-tasks-per-child=1")
    with CeleryWorker("tests.programs.apps.forked", *options, env=worker_env) as worker:
        wait_until(admin[name].writes.find_one, "the parent's first write")
        looks = [broker.result(task) for task in [broker.send("look") for _ in range(4)]]
        admin[name].orders.insert_one({"_id": "stop"})
        wait_until(lambda: admin[name].outcome.count_documents({}) == 2, "the parent's transaction to commit")
        assert "Traceback" not in worker.log + worker.stderr
    assert len({look.pop("pid") for look in looks}) == 4
    facts = dict.fromkeys(("same_client", "same_key", "own_connection", "sees_writes"), True)
    assert looks == [{"at_first": [0, 0, 0, 0], **facts}] * 4
    count = admin[name].outcome.find_one({"_id": "count"})["count"]
    assert sorted(each["number"] for each in admin[name].writes.find()) == list(range(count))


def move_over(source):
    changes = {
        "from pymongo import MongoClient": "from greenpool import MongoClient",
        "\nclient = ": "\nfrom greenpool.adapters.celery import install\n\ninstall(app)\n\nclient = ",
    }
    for old, new in changes.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def bank_for_a_day(broker):
    def run_all(task, calls):
        return [broker.result(each) for each in [broker.send(task, *call) for call in calls]]

    owners = ["a", "b", "c", "d", "e"]
    return [
        sorted(run_all("open_account", [[owner] for owner in owners * 2])),
        run_all("transfer", [[owners[n % 5], owners[(n + 2) % 5], n] for n in range(10)]),
        broker.run("next_number"),
        sorted(run_all("next_number", [[]] * 40)),
        broker.run("statement"),
    ]


@pytest.mark.parametrize(("pool", "concurrency", "processes"), [("gevent", 40, 1), ("prefork", 2, 3)])
def test_an_ordinary_app_moves_over_with_one_import_and_install(
    worker_env, broker, admin, name, tmp_path, pool, concurrency, processes
):
    source = (Path(__file__).parent / "apps" / "ordinary.py").read_text()
    (tmp_path / "before.py").write_text(source)
    (tmp_path / "after.py").write_text(move_over(source))
    options = ("--pool", pool, "--concurrency", str(concurrency))
    env = {**worker_env, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with CeleryWorker("before", *options, env={**env, "NAME": f"{name}_before"}):
        expected = bank_for_a_day(broker)
    assert expected[-1] == "a 106\nb 106\nc 96\nd 96\ne 96\n"
    with CeleryWorker("after", *options, env=env) as worker, counting_connections(admin, name) as counts:
        assert bank_for_a_day(broker) == expected
        pools = broker.inspect(worker)["pools"]
        assert any(each["created"] for name, each in pools.items() if name.startswith("mongodb"))
    # Two keys, which differ in options that their monitors do not mind.
    assert max(counts) <= processes * (2 * min(10, concurrency) + MONITORS)


def test_a_worker_inside_a_test_drains_and_leaves_the_pools_usable():
    run_program(
        """
        import celery.worker.consumer  # before install(), as Celery's pytest plug-in has it
        from celery import Celery
        from celery.contrib.testing.worker import start_worker

        import greenpool
        from greenpool.adapters.celery import install
        from tests.support import until_stats

        app = Celery(broker="memory://", backend="cache+memory://")
        app.conf.broker_transport_options = {"polling_interval": 0.01}
        install(app)
        pool = greenpool.Pool(object)

        @app.task
        def task():
            return pool.current() and pool.stats().in_use

        with start_worker(app, perform_ping_check=False, shutdown_timeout=60):
            assert task.delay().get(60, interval=0.01) == 1
            until_stats(pool, in_use=0, idle=1)
            celery.worker.state.should_stop = 0
            until_stats(pool, open=0)
        assert pool.current()
        """,
        runtime="threads",
    )
