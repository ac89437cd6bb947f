"""A key for each tenant, beside a dictionary of PyMongo clients. Each contender has a process of its own."""

from gevent import monkey

monkey.patch_all()

import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from functools import cache, partial

import gevent
import pymongo

import greenpool
from benchmarks.harness import QUICK, Table, in_turn
from tools import census
from tools.servers import Mongod

CAP, GREENLETS = 50, 600
SHAPES = ("even", "skewed", "loyal")
SECONDS = 0.2 if QUICK else 1.5


def traffic(find, tenants: int, shape: str) -> dict[str, float]:
    """Each operation picks its tenant, evenly or by Zipf's law, or each greenlet stays with one."""
    weights = [1 / rank if shape == "skewed" else 1 for rank in range(1, tenants + 1)]
    visits = itertools.cycle(random.Random(1).choices(range(tenants), weights, k=50_000))
    waits, began = [], time.perf_counter()

    def loop(number: int) -> None:
        while (started := time.perf_counter()) < began + SECONDS:
            find(number % tenants if shape == "loyal" else next(visits))
            waits.append(time.perf_counter() - started)
            gevent.sleep(0)

    gevent.joinall([gevent.spawn(loop, number) for number in range(GREENLETS)], raise_error=True)
    return {"rate": len(waits) / (time.perf_counter() - began), "longest": max(waits) * 1000, "operations": len(waits)}


def serve_tenants(url: str, contender: str, tenants: str) -> dict[str, float]:
    if contender == "PyMongo":
        client_of = cache(lambda _: pymongo.MongoClient(url))
    else:
        greenpool.configure(max_connections=CAP if contender == "capped" else None)
        client_of = lambda tenant: greenpool.MongoClient(url, suffix=tenant)  # noqa: E731

    def find(tenant: int) -> None:
        client_of(tenant).shop.things.find_one(1)

    def first_answer(tenant: int) -> float:
        started = time.perf_counter()
        find(tenant)
        return (time.perf_counter() - started) * 1000

    def connects() -> int:
        return client_of(0).admin.command("serverStatus")["connections"]["totalCreated"]

    gevent.sleep(0)
    greenlets, sockets = census.greenlets(), census.sockets()
    find(0)  # what either library loads at its first use is no tenant's cost
    memory = census.resident_bytes()
    figures = {"first": statistics.median(map(first_answer, range(1, int(tenants))))}
    for shape in SHAPES:
        traffic(find, int(tenants), shape)  # until the pools have grown
        before = connects()
        measured = traffic(find, int(tenants), shape)
        measured["connects"] = (connects() - before) / measured["operations"] * 1000
        figures |= {f"{shape} {name}": value for name, value in measured.items()}
    gevent.sleep(0.2)
    figures["memory"] = (census.resident_bytes() - memory) / 1e6
    return figures | {"sockets": census.sockets() - sockets, "greenlets": census.greenlets() - greenlets}


def ever_new_suffixes(url: str, total: str) -> dict[str, float]:
    suffixes, figures = itertools.count(), {}

    def visit(until: int) -> None:
        while (suffix := next(suffixes)) < until:
            greenpool.MongoClient(url, suffix=suffix).shop.things.find_one(1)

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for until in (int(total) // 10, int(total)):
        gevent.joinall([gevent.spawn(visit, until) for _ in range(20)], raise_error=True)
        figures[f"Sockets after {until:,}"] = census.sockets()
        figures[f"Greenlets after {until:,}"] = census.greenlets()
        figures[f"Memory in MB after {until:,}"] = census.resident_bytes() / 1e6
    return figures


def apart(function, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.tenants", "--child", function.__name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command + ["--quick"] * QUICK))


def compare(table: Table, url: str, tenants: int) -> None:
    runs = {name: partial(apart, serve_tenants, url, name, tenants) for name in ("uncapped", "capped", "PyMongo")}
    figures = in_turn(runs, rounds=3)
    rows = [("sockets", "sockets", ""), ("background greenlets", "greenlets", ""), ("growth of memory", "memory", "MB")]
    rows += [("a new tenant's first answer", "first", "ms")]
    rows += [(f"{shape} traffic", f"{shape} rate", "ops/s") for shape in SHAPES]
    for label, name, unit in rows:
        table.add(f"{tenants:,} tenants: {label}", unit, figures["uncapped"][name], figures["PyMongo"][name])
    rows = [rows[0], rows[2], *rows[4:], ("longest wait, even traffic", "even longest", "ms")]
    for label, name, unit in rows:
        table.add(f"{tenants:,} tenants, cap {CAP}: {label}", unit, figures["capped"][name], figures["PyMongo"][name])
    for shape in SHAPES:
        work = f"{tenants:,} tenants, cap {CAP}: connects in 1,000 operations, {shape} traffic"
        table.add(work, "", figures["capped"][f"{shape} connects"])


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))  # PyMongo needs them
    with Mongod() as server:
        with pymongo.MongoClient(server.url) as client:
            client.shop.things.insert_one({"_id": 1, "text": "x" * 100})
        with Table("tenants", "Tenants") as table:
            for tenants in (20,) if QUICK else (20, 200, 2000):
                compare(table, server.url, tenants)
        with Table("suffixes", "A new suffix for each request") as table:
            for work, value in apart(ever_new_suffixes, server.url, 1000 if QUICK else 100_000).items():
                table.add(work, "", value)


if __name__ == "__main__":
    if "--child" in sys.argv:
        name, *arguments = (each for each in sys.argv[2:] if each != "--quick")
        print(json.dumps(globals()[name](*arguments)), flush=True)
        os._exit(0)  # PyMongo would wait for each of its thousands of monitors
    main()
