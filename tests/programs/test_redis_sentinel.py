"""`redis+sentinel://` on real Sentinels, beside redis-py's own `Sentinel`."""

import contextlib

import pytest
import redis

import greenpool
from tests.support import eventually, run_program
from tools import servers
from tools.servers import HOST, free_port

PASSWORD = ("--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", "0")


def state_of(sentinel):
    with redis.Redis(HOST, sentinel.port, password="watch") as client:
        state = client.sentinel_master("shop")
    return state["num-other-sentinels"], state["num-slaves"]


def node(*arguments):
    server = servers.Redis(*PASSWORD, *arguments)
    server.arguments += ("--dir", str(server.folder))
    return server


@pytest.fixture(scope="module")
def deployment():
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(node())
        replica = stack.enter_context(node("--replicaof", HOST, str(primary.port)))
        with redis.Redis(HOST, replica.port, password="p@ss") as client:
            eventually(lambda: client.info("replication")["master_link_status"] == "up")
        sentinels = [
            stack.enter_context(servers.Sentinel(primary, password="watch", primary_password="p@ss")) for _ in range(3)
        ]
        for each in sentinels:
            eventually(lambda each=each: state_of(each) == (2, 1))
        hosts = ",".join([f"{HOST}:{free_port()}", *(each.address for each in sentinels)])  # the first is down
        yield f"redis+sentinel://:p%40ss@{hosts}/shop/2?sentinel_password=watch", primary, replica


def test_the_url_leads_to_the_primary_or_to_a_replica(deployment):
    url, primary, replica = deployment
    pool = greenpool.get_pool(url)
    assert (pool.client.info()["tcp_port"], pool.client.client_info()["db"]) == (primary.port, 2)
    assert greenpool.Redis.from_url(url, is_master=False).info()["tcp_port"] == replica.port
    assert pool.name.endswith("/shop/2") and "ss@" not in pool.name and "watch" not in pool.name
    assert pool.stats().created == 1
    with pytest.raises(redis.sentinel.MasterNotFoundError, match="'unknown'"):
        greenpool.Redis.from_url(url.replace("/shop/", "/unknown/")).ping()


def test_a_crowd_and_a_subscriber_follow_a_failover_as_redis_pys_do(deployment):
    url, primary, replica = deployment
    run_program(
        """
        import os, signal, sys, time, redis, greenpool
        from redis.backoff import ConstantBackoff
        from redis.retry import Retry
        from tests.support import Task, eventually, run_all
        from tests.twins.redis_support import outcome_of
        url, primary_pid, old_port, new_port = sys.argv[1], *map(int, sys.argv[2:])

        def ports_written_to(client):
            return {each[1] for each in run_all(20, lambda _: (client.incr("count"), client.info()["tcp_port"]))}

        def finds_the_new_primary(client):
            return eventually(lambda: outcome_of(ports_written_to, client) == {new_port} or time.sleep(0.1), 50)

        hosts = [each.split(":") for each in url.split("@")[1].split("/")[0].split(",")]
        manager = redis.Sentinel([(host, int(port)) for host, port in hosts], sentinel_kwargs={"password": "watch"})
        theirs = manager.master_for("shop", db=2, password="p@ss")
        ours = greenpool.Redis.from_url(url, retry=Retry(ConstantBackoff(0.1), 500))
        clients = [theirs, greenpool.Redis.from_url(url)]
        assert [ports_written_to(each) for each in (*clients, ours)] == [{old_port}] * 3
        news = ours.pubsub()
        news.subscribe("news")
        assert news.get_message(timeout=20)["type"] == "subscribe"

        os.kill(primary_pid, signal.SIGKILL)
        retrying = Task(ports_written_to, ours)
        assert run_all(2, lambda number: finds_the_new_primary(clients[number])) and retrying.result() == {new_port}
        assert news.get_message(timeout=20)["type"] == "subscribe"
        assert ours.publish("news", "moved") == 1 and news.get_message(timeout=20)["data"] == b"moved"
        own = ours.connection_pool.make_connection()
        own.connect()
        assert own.port == new_port
        """,
        *(url, primary.process.pid, primary.port, replica.port),
        runtime="gevent",
    )
