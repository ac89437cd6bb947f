"""One gunicorn gevent worker under wrk: greenpool and its middleware beside one shared PyMongo client."""

import contextlib
import timeit
from functools import partial
from urllib.request import urlopen

import flask
import pymongo
from werkzeug.test import create_environ

from benchmarks import wrk
from benchmarks.harness import QUICK, Table, in_turn
from greenpool.adapters.wsgi import Middleware
from tools.servers import ReplicaSet
from tools.workers import Gunicorn

DOCUMENTS = {
    "small": {"name": "Darjeeling", "price": 4.5, "tags": ["tea", "black"]},
    "large": {f"field{number}": "x" * 90 for number in range(200)},
}
LABELS = {"small": "A small document", "large": "A 20 kB document", "order": "A read, an update and an insert"}


def gunicorn(app: str, **env: object) -> Gunicorn:
    return Gunicorn(app, "--worker-connections=2000", "--keep-alive=60", env=env)


def settled_load(server: Gunicorn, path: str, connections: int) -> dict[str, float]:
    figures = wrk.load(server.url + path, connections)
    # This one queues behind what wrk has left in flight, which must not run on into the next turn.
    urlopen(server.url + path).close()
    return figures


def compare(table: Table, servers: dict[str, Gunicorn], path: str, connections: int) -> None:
    turns = {name: partial(settled_load, server, f"/{path}", connections) for name, server in servers.items()}
    figures = in_turn(turns, rounds=3)
    for name, option in (("greenpool", ""), ("batch", ", `batch=True`")):
        work = f"{LABELS[path]}, {connections:,} connections{option}"
        table.add(work, "requests/s", figures[name]["rate"], figures["pymongo"]["rate"])
        table.add(f"{work}, p99", "ms", figures[name]["p99"], figures["pymongo"]["p99"])


def empty(environ, start_response):
    start_response("200 OK", [])
    return [b""]


def streamed(environ, start_response):
    """A body that needs closing, as every framework's does."""
    start_response("200 OK", [])
    return iter([b""])


def seconds_a_call(app, calls: int) -> float:
    environ = create_environ()

    def start_response(status, headers):
        pass

    def serve():
        body = app(environ, start_response)
        for _ in body:
            pass
        if hasattr(body, "close"):
            body.close()

    return min(timeit.repeat(serve, number=calls, repeat=2 if QUICK else 15)) / calls


def measure_scope(table: Table, server: Gunicorn) -> None:
    """A difference this small drowns in a server's noise, so the scope is timed alone."""
    site = flask.Flask(__name__)
    site.get("/")(lambda: "")
    in_server = 1 / wrk.load(server.url + "/", 10)["rate"]
    for what, app, request in (
        ("an empty request", empty, in_server),
        ("an empty Flask request", streamed, in_server + seconds_a_call(site, 300)),
    ):
        cost = seconds_a_call(Middleware(app), 10_000) - seconds_a_call(app, 10_000)
        table.add(f"The scope of {what}", "µs", cost * 1e6)
        table.add(f"The scope's share of {what}", "%", cost / request * 100)


def main() -> None:
    with ReplicaSet() as mongo, contextlib.ExitStack() as stack, Table("wsgi", "gunicorn under wrk") as table:
        with pymongo.MongoClient(mongo.url) as client:
            for size, document in DOCUMENTS.items():
                client.bench[size].insert_many({"_id": number, **document} for number in range(1000))
            client.bench.stock.insert_many({"_id": number} for number in range(1000))
            client.bench.create_collection("orders")
        url = f"{mongo.url}&w=1"
        servers = {
            name: stack.enter_context(gunicorn("benchmarks.apps.documents:app", CONTENDER=name, MONGODB_URI=url))
            for name in ("pymongo", "greenpool", "batch")
        }
        for server in servers.values():
            settled_load(server, "/order", 200)  # opens the connections
        for path, connections in (("order", 50), ("small", 10), ("small", 1000), ("large", 1000)):
            compare(table, servers, path, connections)
        measure_scope(table, servers["pymongo"])


if __name__ == "__main__":
    main()
