"""A plain callable's clients, beside the bare client or the bare call."""

import collections
import contextlib
import dataclasses
import http.server
import importlib
import queue
import select
import socket
import threading
import types

import greenlet
import pytest
import requests

import greenpool
from greenpool import Pool, get_pool, scope
from tests.drivers.support import LineClient
from tests.support import RUNTIME, Holding, Task, Timeout, eventually, green, lease_once, pause
from tools.servers import HOST


@pytest.fixture
def website():
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self):
            body = str(self.client_address[1]).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.daemon_threads = True
        serving = Task(server.serve_forever, 0.01)
        yield f"http://{HOST}:{server.server_address[1]}"
        server.shutdown()
        serving.result()


def test_requests_in_turn_use_one_socket(website):
    def sockets(lease):
        def fetch():
            with lease() as session:
                return session.get(website).text

        return len({fetch() for _ in range(100)})

    with requests.Session() as bare:
        assert sockets(Pool(requests.Session).lease) == sockets(lambda: contextlib.nullcontext(bare)) == 1


def wait_for_a_full_queue():
    full = queue.Queue(1)
    full.put(None)
    with pytest.raises(queue.Full):
        full.put(None, timeout=0.001)


def wait_for_a_lock():
    with (lock := threading.Lock()):
        assert not lock.acquire(timeout=0.001)


def wait_for_a_socket():
    near, far = socket.socketpair()
    with near, far:
        assert select.select([near], [], [], 0.001) == ([], [], [])


def wait_for_an_empty_queue(module=queue):
    with pytest.raises(queue.Empty):
        module.Queue().get(timeout=0.001)


def wait_in_the_runtimes_queue():
    wait_for_an_empty_queue(importlib.import_module(f"{RUNTIME}.queue"))


WAITS = [
    lambda: threading.Event().wait(0.001),
    wait_for_an_empty_queue,
    wait_for_a_full_queue,
    wait_for_a_lock,
    wait_for_a_socket,
    wait_in_the_runtimes_queue,
]


@green
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_expires_is_no_interruption(factory, wait):
    pool = Pool(factory)
    with pool.lease() as first:
        wait()
    assert lease_once(pool) is first


def with_a_silent_timeout(call):
    with Timeout(0.01, False):
        call()


def with_timeout(call):
    importlib.import_module(RUNTIME).with_timeout(0.01, call, timeout_value=None)


@green
@pytest.mark.parametrize("limit", [with_a_silent_timeout, with_timeout])
@pytest.mark.parametrize("call", [lambda: pause(30), lambda: threading.Event().wait(30)], ids=["sleep", "timed wait"])
def test_a_timeout_that_cuts_a_wait_short_is_one(factory, limit, call):
    pool = Pool(factory)
    with pool.lease() as first:
        limit(call)
    assert lease_once(pool) is not first


@green
def test_a_sockets_own_timeout_is_an_interruption(redis_server):
    pool = Pool(lambda: LineClient(redis_server.port))
    with pool.lease() as first, pytest.raises(TimeoutError):
        first.socket.settimeout(0.01)
        first.ask("BLPOP nothing 30")
    assert lease_once(pool) is not first


@green
@pytest.mark.parametrize("replaced", ["before the lease", "inside it"])
def test_a_later_tracer_that_does_not_chain_crosses_no_reply(redis_server, redis_admin, name, replaced):
    pool, seen = Pool(lambda: LineClient(redis_server.port), max_size=1), []

    def replace(when):
        if when == replaced:
            greenlet.settrace(lambda event, _: seen.append(event))

    lease_once(pool)
    try:
        replace("before the lease")
        with pool.lease() as client:
            replace("inside it")
            with_a_silent_timeout(lambda: client.ask(f"BLPOP {name} 30"))
        redis_admin.rpush(name, "the old reply")
        seen.clear()
        with pool.lease() as client:
            assert client.ask("ECHO mine") == "mine"
        assert lease_once(pool) is client and seen
    finally:
        greenlet.settrace(None)


@dataclasses.dataclass
class Config:
    db: str


def read_database(config):
    return types.SimpleNamespace(db=config["inner"][0]["db"], kind=type(config["inner"][0]))


Pair = collections.namedtuple("Pair", "first second")
CONTAINERS = [collections.UserDict, collections.OrderedDict, lambda db: collections.ChainMap({}, {"db": db})]


@pytest.mark.parametrize("make", CONTAINERS)
@pytest.mark.parametrize("outer", [dict, collections.UserDict, lambda **items: types.MappingProxyType(items)])
def test_changing_an_argument_later_changes_no_pool(make, outer):
    mine = make(db="a")
    bare = read_database(outer(inner=Pair(mine, None)))
    first = get_pool(read_database, config=outer(inner=Pair(mine, None)))
    getattr(mine, "parents", mine)["db"] = "b"
    second = get_pool(read_database, config=outer(inner=Pair(mine, None)))
    assert get_pool(read_database, config={"inner": Pair(make(db="a"), None)}) is first
    assert (lease_once(first), lease_once(second).db) == (bare, "b")


def test_an_object_that_changes_is_passed_as_it_is_and_gets_another_pool():
    mine = Config("a")
    first = get_pool(dict, config=mine)
    assert get_pool(dict, config=Config("a")) is first and lease_once(first)["config"] is mine
    mine.db = "b"
    assert len({first, get_pool(dict, config=mine), get_pool(dict, config=Config("a"))}) == 3


def test_an_object_inside_an_argument_is_passed_as_it_is():
    lock = threading.Lock()
    assert lease_once(get_pool(dict, config=collections.UserDict(locks=[lock])))["config"]["locks"][0] is lock


@pytest.mark.parametrize("generator_starts", ["before the scope", "inside the scope"])
@pytest.mark.parametrize("generator_takes_one", [False, True])
def test_a_generators_scope_never_ends_its_consumers_lease(factory, generator_starts, generator_takes_one):
    pool = Pool(factory)

    def generate():
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope())
            yield generator_takes_one and pool.current()

    generator = generate()
    if generator_starts == "before the scope":
        next(generator)
    with scope():
        if generator_starts == "inside the scope":
            next(generator)
        mine = pool.current()
        assert list(generator) == []
        other = Holding(pool)
        assert other.client is not mine and pool.current() is mine and not mine.closed
        other.finish()
    eventually(lambda: not greenpool.stats()[pool.key].in_use)
