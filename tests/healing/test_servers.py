"""Limits, on real servers and across drivers."""

import time

import pytest

import greenpool
from greenpool import PoolTimeout, get_pool
from tests.drivers.support import pg8000_pool, run
from tests.support import GREEN, Task, run_all
from tools.servers import Redis


def sockets_of(*pools):
    return sum(stats.open + stats.connecting for stats in (pool.stats() for pool in pools))


@pytest.mark.parametrize("driver", ["psycopg", "pg8000"])
def test_a_postgresql_role_that_may_have_three_connections_serves_thirty_callers(
    postgres, postgres_admin, name, driver
):
    def work(_):
        for _ in range(10):
            with pool.lease() as connection:
                run(connection, "SELECT pg_sleep(0.001)")

    postgres_admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'x' CONNECTION LIMIT 3")
    if driver == "psycopg":
        pool = get_pool(postgres.url, user=name, password="x")
    else:
        pool = pg8000_pool(postgres, user=name, password="x", database="postgres")
    with pool.lease():
        run_all(30, work)
    assert pool.stats().created == 3


def test_a_redis_that_takes_three_clients_serves_thirty_callers():
    with Redis("--maxclients", "3", "--hz", "500") as server:
        client = get_pool(server.url).client
        client.ping()
        assert run_all(30, lambda _: [client.blpop("nothing", 0.002) for _ in range(3)]) == [[None] * 3] * 30


def test_a_timeout_names_the_subscription_that_has_held_a_connection_longest(redis_server):
    pool = get_pool(redis_server.url, max_size=2, acquire_timeout=0.5)
    with pool.client.pubsub() as subscriber:
        subscriber.subscribe("news")
        with pool.lease() as client, pytest.raises(PoolTimeout, match="by a subscription"):
            client.ping()
            Task(pool.client.ping).result()


@pytest.mark.parametrize(("cap", "requests"), [(4, 40), (50, 500 if GREEN else 100)])
def test_requests_that_use_mongodb_and_redis_inside_a_postgresql_lease_are_all_served(
    postgres, redis_server, mongo, cap, requests
):
    def request(number):
        with sql.lease() as connection:
            run(connection, "SELECT 1")
            documents.client.shop.things.find_one()
            peaks.append(sockets_of(sql, documents, cache))
            return int(cache.client.echo(number))

    greenpool.configure(max_connections=cap)
    sql, documents, cache, peaks = (
        get_pool(postgres.url, max_size=100),
        get_pool(mongo.url),
        get_pool(redis_server.url),
        [],
    )
    documents.wait_ready()
    assert run_all(requests, request) == list(range(requests))
    assert max(peaks) <= cap + 1
    assert sum(pool.stats().created for pool in (sql, documents, cache)) <= 3 * cap + 10


def test_steady_traffic_over_three_keys_under_a_cap_of_six_settles(redis_server):
    def work(number):
        while not over:
            with pools[number % 3].lease() as client:
                client.ping()
            time.sleep(0.001 * (number % 3))

    greenpool.configure(max_connections=6)
    pools, over = [get_pool(redis_server.url, suffix=number) for number in range(3)], False
    tasks = [Task(work, number) for number in range(12)]
    time.sleep(1)
    over = True
    for task in tasks:
        task.result()
    assert 6 <= sum(pool.stats().created for pool in pools) <= 20
