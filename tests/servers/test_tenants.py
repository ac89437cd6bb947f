import gc

import pytest

import greenpool
from greenpool import MongoClient, get_pool
from tests.mongo.support import PlainClient, connection_id, server_connections
from tests.support import eventually, run_all, run_program
from tools import census
from tools.load import Load
from tools.servers import Mongod


@pytest.fixture(scope="module")
def server():
    with Mongod() as started:
        yield started


def test_a_new_suffix_costs_no_monitor_and_no_greenlet(mongo, admin, name):
    def tenant(number):
        return MongoClient(mongo.url, appname=name, suffix=number)

    first = connection_id(tenant(0))
    eventually(lambda: server_connections(admin, name) == 3)
    before = census.greenlets()
    assert len({first, *(connection_id(tenant(number)) for number in range(1, 50))}) == 50
    assert server_connections(admin, name) == 50 + 2
    assert census.greenlets() <= before


def test_closing_one_key_leaves_the_others_running(mongo, admin, name):
    kept, closed = (MongoClient(mongo.url, appname=name, suffix=number) for number in range(2))
    connection_id(closed)
    own = connection_id(kept)
    get_pool(closed).close()
    assert connection_id(kept) == own
    eventually(lambda: server_connections(admin, name) == 3)


def test_200_busy_tenants_are_all_served_under_a_cap_of_50(server):
    greenpool.configure(max_connections=50)
    counts = []
    with PlainClient(server.url, maxPoolSize=1, serverMonitoringMode="poll") as watcher:

        def count(_=None):
            counts.append(watcher.admin.command("serverStatus")["connections"]["current"])

        def work(number):
            things = MongoClient(server.url, suffix=number % 200).shop.things
            return [things.find_one() for _ in range(10)]

        count()
        with Load(count, greenlets=1, pause=0):
            assert run_all(600, work) == [[None] * 10] * 600
    assert 50 <= max(counts) - counts[0] <= 60


def test_an_unused_key_gives_everything_up_and_a_kept_client_still_works(server, name):
    options = {"appname": name, "max_idle": 0.1}
    with PlainClient(server.url) as watcher:
        server_connections(watcher, name)
        before = census.greenlets()
        kept = MongoClient(server.url, suffix="kept", **options)
        run_all(20, lambda number: connection_id(MongoClient(server.url, suffix=number, **options)))
        connection_id(kept)
        eventually(lambda: server_connections(watcher, name) == 0)
        eventually(lambda: census.greenlets() <= before)
    eventually(lambda: (gc.collect(), list(greenpool.stats()))[1] == [get_pool(kept).key])
    assert connection_id(kept)
    assert greenpool.get_pool(server.url, suffix="kept", **options) is greenpool.get_pool(kept)


def test_a_new_suffix_for_each_request_stays_bounded(server):
    """`make bench` runs the same with 100,000, and the default limits."""
    run_program(
        """
        import resource, sys, greenpool
        from tests.support import eventually, run_all
        from tools import census
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        greenpool.configure(max_keys=300)

        def visit(start, count):
            for number in range(start, start + count):
                greenpool.MongoClient(sys.argv[1], suffix=number).shop.things.find_one()

        def wave(number):
            run_all(10, lambda each: visit(number * 1000 + each * 100, 100))
            eventually(lambda: census.sockets() < 200)
            eventually(lambda: (census.blocks(), len(greenpool.stats()) <= 300)[1])
            assert census.greenlets() < 50
            return census.blocks()

        sizes = [wave(number) for number in range(4)]
        assert sizes[-1] - sizes[1] < 40_000, sizes
        """,
        server.url,
    )
