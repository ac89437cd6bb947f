"""redis-py's objects that keep a connection, and its pool's lesser-known doors."""

import gc

import pytest
import redis

import greenpool
from tests.support import Task, until_stats


@pytest.fixture
def pool(redis_server):
    return greenpool.get_pool(redis_server.url, max_size=1, acquire_timeout=5)


@pytest.mark.parametrize("entered", [False, True])
def test_a_dropped_monitor_frees_its_place(pool, entered):
    monitor = pool.client.monitor()
    if entered:
        monitor.__enter__()
    del monitor
    gc.collect()
    assert pool.client.echo("next") == b"next"


def test_collecting_a_closed_monitor_takes_nothing_from_the_next_holder(pool):
    with pool.client.monitor() as monitor:
        pass
    with pool.client.client() as single:
        del monitor
        gc.collect()
        assert single.ping() and pool.stats().in_use == 1


def test_a_monitor_outlives_its_maker(pool, redis_admin, name):
    with Task(greenpool.scope(pool.client.monitor)).result() as monitor:
        redis_admin.echo(name)
        assert any(each["command"] == f"ECHO {name}" for each in monitor.listen())
    until_stats(pool, in_use=0)


def test_redis_pys_own_single_connection_client_outlives_its_maker(pool):
    make = greenpool.scope(redis.Redis)
    single = Task(make, connection_pool=pool.client.connection_pool, single_connection_client=True).result()
    assert pool.stats().in_use == 1 and single.ping()
    single.close()
    until_stats(pool, in_use=0, closed=0)


def test_our_class_works_over_a_plain_pool(pool, redis_server):
    with type(pool.client).from_url(redis_server.url) as plain, plain.client() as single:
        assert single.ping()


def test_make_connection_gives_one_that_is_not_pooled(pool):
    connections = pool.client.connection_pool
    connection = connections.make_connection()
    connection.send_command("PING")
    assert connection.read_response() == b"PONG" and connections.owns_connection(connection)
    connections.release(connection)
    connection.disconnect()
    assert pool.stats().created == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{"driver_info": None}, {"lib_name": None, "lib_version": None}])
def test_none_turns_the_librarys_name_off(pool, redis_server, options):
    assert pool.client.client_info()["lib-name"]
    assert not greenpool.get_pool(redis_server.url, **options).client.client_info()["lib-name"]
