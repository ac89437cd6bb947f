"""`make demo`: shows from the server's own connection ids who shared a connection. It writes nothing."""

from gevent import monkey

monkey.patch_all()

import os
from contextlib import ExitStack

import gevent

import greenpool
from greenpool import MongoClient
from tools.servers import Mongod

GREENLETS, SIZE, SUFFIXES = 300, 5, ("web", "reports")


def connection_id(client: MongoClient) -> tuple[object, int]:
    reply = client.admin.command("hello")
    return reply.get("topologyVersion", {}).get("processId"), reply["connectionId"]  # each router counts by itself


def visit(url: str, suffix: str) -> set[tuple[object, int]]:
    """The connections that this greenlet saw during one lease."""
    client = MongoClient(url, maxPoolSize=SIZE, suffix=suffix)  # each greenlet asks for a client anew
    with greenpool.get_pool(client).lease():
        return {connection_id(client) for _ in range(5)}


def show(claim: str, holds: bool) -> bool:
    print(f"{'yes' if holds else 'NO '}  {claim}")
    return holds


def demonstrate(url: str) -> bool:
    visits = {suffix: [gevent.spawn(visit, url, suffix) for _ in range(GREENLETS // 2)] for suffix in SUFFIXES}
    leases = {suffix: [each.get() for each in greenlets] for suffix, greenlets in visits.items()}
    used = {suffix: set().union(*seen) for suffix, seen in leases.items()}
    for suffix, ids in used.items():
        print(f"suffix={suffix!r}: {len(leases[suffix])} greenlets ran on connections {sorted(id for _, id in ids)}")
    servers = len({server for ids in used.values() for server, _ in ids})
    kept = all(len(seen) == len(dict(seen)) for each in leases.values() for seen in each)
    print()
    verdicts = [
        show("equal options shared their connections", all(len(ids) <= SIZE * servers for ids in used.values())),
        show("the two suffixes shared none", not set.intersection(*used.values())),
        show("each lease kept its own from start to end", kept),
    ]
    print()
    greenpool.report()
    return all(verdicts)


with ExitStack() as stack:
    uri = os.environ.get("MONGODB_URI") or stack.enter_context(Mongod()).url
    stack.callback(greenpool.close_all)
    raise SystemExit(0 if demonstrate(uri) else 1)
