"""Runs calls in one turn of the hub, and shows what came of them."""

import contextlib
from collections.abc import Mapping
from functools import partial

import greenpool
from greenpool.drivers.mongo.batch import events, traffic
from tests.support import Holding, Task, pause


def merge_openly(change=setattr):
    """Merge even two calls, so that the cases can be small, and let listeners see the merged commands."""
    change(traffic, "FEWEST_CALLERS", 1)
    change(traffic, "FEWEST_CALLS", 2)
    change(traffic, "REST", 0)
    change(events, "MERGED", ())


def start(function, arguments):
    return [Task(function, each) for each in arguments]


def together(function, arguments):
    return [task.result() for task in start(function, arguments)]


def settle():
    """Let the hub turn until every caller that is ready has found its batch, and its sender has run."""
    for _ in range(8):
        pause(0)


@contextlib.contextmanager
def occupied(collection):
    """Keep the only connection of this collection's pool busy."""
    holding = Holding(greenpool.get_pool(collection.database.client), lambda client: client.admin.command("ping"))
    try:
        yield
    finally:
        holding.finish()


@contextlib.contextmanager
def stalled(admin, collection, command):
    """Have the server hold this collection's finds or inserts until the block ends."""
    point = {"find": "shardWaitInFindBeforeMakingBatch", "insert": "hangDuringBatchInsert"}[command]
    data = {"nss": collection.full_name}
    before = admin.admin.command("configureFailPoint", point, mode="alwaysOn", data=data)["count"]
    try:
        yield lambda: admin.admin.command("waitForFailPoint", point, timesEntered=before + 1, maxTimeMS=20_000)
    finally:
        admin.admin.command("configureFailPoint", point, mode="off")


def finds(seen):
    """How many ids each `find` asked for, or None for one that was not merged."""
    wanted = [event.command["filter"].get("_id") for event in seen.named("find")]
    return [len(each["$in"]) if isinstance(each, dict) and "$in" in each else None for each in wanted]


def inserts(seen):
    """How many documents each `insert` carried, or None for one that was not merged."""
    commands = [event.command for event in seen.named("insert")]
    return [None if command["ordered"] else len(command["documents"]) for command in commands]


def exactly(value):
    """Equal only for values of equal types, with their fields in equal order."""
    if isinstance(value, Mapping):
        return type(value), [(name, exactly(each)) for name, each in value.items()]
    if isinstance(value, list):
        return [exactly(each) for each in value]
    return type(value), repr(value)


def outcome(function, *args):
    try:
        return "returned", exactly(function(*args))
    except Exception as error:
        details = getattr(error, "details", None) or {}
        lasting = {name: value for name, value in details.items() if name not in ("$clusterTime", "operationTime")}
        return "raised", type(error), getattr(error, "code", None), exactly(lasting)


def outcomes_together(function, arguments):
    return together(partial(outcome, function), arguments)


def outcomes_in_turn(function, arguments):
    return [outcome(function, each) for each in arguments]
