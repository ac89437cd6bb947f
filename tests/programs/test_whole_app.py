"""examples/shop under 500 requests at once, with the sockets of its one web worker as the servers count them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import redis

from tests.frameworks.support import sessions
from tests.mongo.support import server_connections
from tests.programs.support import MONITORS, Browser, fetch_json
from tests.support import ROOT
from tools.servers import Redis
from tools.workers import CeleryWorker, Gunicorn

REQUESTS, CAP = 500, 50


def order_all_at_once(server):
    """How many customers got no answer, or a wrong one."""
    with contextlib.ExitStack() as stack:
        browsers = [stack.enter_context(Browser(server)) for _ in range(REQUESTS)]
        for customer, browser in enumerate(browsers):
            browser.timeout = 90
            browser.request("GET", f"/orders/{customer}")
        responses = [browser.getresponse() for browser in browsers]
        answers = [json.load(response) if response.status == 200 else None for response in responses]
    return sum(answer != {"greeting": f"Hello, {n}", "total": n * 3} for n, answer in enumerate(answers))


@contextlib.contextmanager
def stopped(process):
    """Places move between pools, so three counts add up only if the process stands still meanwhile."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.fixture
def rush(mongo, admin, postgres, postgres_admin, name):
    """Runs the shop, and gives its failures, the most sockets that it had at one moment, and its report."""

    def count(board):
        # MongoDB's monitors and one subscription for results are outside the pools, like the broker, which is unnamed.
        flags = [each["flags"] for each in board.client_list() if each["name"] == name]
        return {
            "mongodb": max(server_connections(admin, name) - MONITORS, 0),
            "redis": len(flags) - any("P" in each for each in flags),
            "postgresql": sessions(postgres_admin, name),
        }

    def settled_count(board, patience):
        """A server notices a closed socket a little late."""
        deadline = time.monotonic() + patience
        while sum((counts := count(board)).values()) > CAP and time.monotonic() < deadline:
            time.sleep(0.01)
        return counts

    def run(switch):
        postgres_admin.execute(f"CREATE DATABASE {name}")
        with Redis() as server, redis.Redis.from_url(server.url, decode_responses=True) as board:
            env = {
                "DJANGO_SETTINGS_MODULE": "examples.shop.settings",
                "GREENPOOL": switch,
                "POSTGRES_URL": postgres.url.removesuffix("postgres") + name,
                "MONGODB_URI": mongo.url,
                "REDIS_URL": server.url,
            }
            subprocess.run(
                [sys.executable, "-m", "django", "migrate", "-v0"], cwd=ROOT, env=os.environ | env, check=True
            )
            with (
                CeleryWorker("examples.shop.tasks", "--pool", "gevent", "--concurrency", "20", env=env) as tasks,
                Gunicorn("examples.shop.wsgi:application", "--timeout=120", env=env | {"ROLE": name}) as web,
                ThreadPoolExecutor() as threads,
            ):
                assert fetch_json(web, "/orders/1")["total"] == 3
                (worker,) = psutil.Process(web.process.pid).children()
                failures, samples = threads.submit(order_all_at_once, web), []
                while not failures.done():
                    time.sleep(0.1)
                    with stopped(worker):
                        samples.append(settled_count(board, 2 if switch == "on" else 0))
                with Browser(web) as browser:
                    report = browser.fetch("/pools").body.decode()
                if switch == "on" and failures.result():
                    print(report, web.stderr[:6000], tasks.log[-3000:], tasks.stderr[-3000:], sep="\n")
        most = {server: max(counts[server] for counts in samples) for server in samples[0]}
        most["together"] = max(sum(counts.values()) for counts in samples)
        print(f"greenpool {switch}: {failures.result()} of {REQUESTS} failed, and the most sockets were {most}")
        return failures.result(), most, report

    return run


@pytest.mark.timeout(300)
def test_under_the_cap_no_request_fails(rush):
    failures, most, report = rush("on")
    assert failures == 0
    assert all(most.values()) and most["together"] <= CAP
    assert all(scheme in report for scheme in ("mongodb://", "redis://", "postgresql://"))


@pytest.mark.timeout(300)
def test_on_the_plain_drivers_the_same_app_opens_far_more(rush):
    _, most, _ = rush("off")
    assert most["together"] > 2 * CAP
