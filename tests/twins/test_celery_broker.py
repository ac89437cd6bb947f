"""kombu's record of unacknowledged messages in Redis, with and without greenpool's way of sending it."""

import contextlib
import random

import kombu
import pytest
import redis

import greenpool
from greenpool.adapters.celery import broker
from tests.support import GREEN, Holding, Timeout, green, run_all


class Side:
    def __init__(self, connection, admin, ours):
        self.channel, self.admin = connection.default_channel, admin
        self.queue = connection.SimpleQueue("jobs", channel=self.channel)
        self.prefix = self.channel.global_keyprefix
        if ours:
            self.keeper = self.channel.qos.pipe_or_acquire = broker.Bookkeeper(self.channel, GREEN)

    def receive(self, *bodies):
        for body in bodies:
            self.queue.put(body)
        return [self.queue.get(timeout=20) for _ in bodies]

    def counts(self):
        unacked, index, jobs = (self.prefix + name for name in ("unacked", "unacked_index", "jobs"))
        return self.admin.hlen(unacked), self.admin.zcard(index), self.admin.llen(jobs)


@pytest.fixture
def open_side(redis_server):
    @contextlib.contextmanager
    def open_side(ours, login="", **transport):
        url, options = (
            f"redis://{login}{redis_server.address}/9",
            {"max_connections": 100, "polling_interval": 0.01, **transport},
        )
        with redis.Redis.from_url(url) as admin, kombu.Connection(url, transport_options=options) as connection:
            admin.flushdb()
            yield Side(connection, admin, ours)

    return open_side


@pytest.fixture
def twins(open_side):
    def run(scenario, **transport):
        outcomes = []
        for ours in (False, True):
            with open_side(ours, **transport) as side:
                outcomes.append(scenario(side))
        assert outcomes[0] == outcomes[1]
        return outcomes[1]

    return run


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_a_message_is_recorded_until_it_is_acknowledged_rejected_or_put_back(twins, prefix):
    def scenario(side):
        acked, rejected, requeued = side.receive("a", "b", "c")
        counts = [side.counts()]
        for step in (acked.ack, rejected.reject, requeued.requeue):
            step()
            counts.append(side.counts())
        return counts, side.queue.get(timeout=20).payload

    assert twins(scenario, global_keyprefix=prefix) == ([(3, 3, 0), (2, 2, 0), (1, 1, 0), (0, 0, 1)], "c")


def test_a_user_who_may_not_run_scripts_acknowledges(twins, redis_admin, name):
    def scenario(side):
        for message in side.receive("a", "b"):
            message.ack()
        return side.counts()

    redis_admin.execute_command("ACL", "SETUSER", name, "on", ">secret", "~*", "&*", "+@all", "-@scripting")
    assert twins(scenario, login=f"{name}:secret@") == (0, 0, 0)


def test_an_error_of_the_server_reaches_the_caller_and_the_next_acknowledgement_works(twins):
    def scenario(side):
        first, second = side.receive("a", "b")
        side.admin.set("unacked_index", "of another type")
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            first.ack()
        side.admin.delete("unacked_index")
        second.ack()
        return first.acknowledged, second.acknowledged, side.counts()

    assert twins(scenario) == (False, True, (0, 0, 0))


@green
@pytest.mark.parametrize("why", ["the cap is full", "the pool is closed"])
def test_an_acknowledgement_that_gets_no_pooled_connection_takes_kombus(open_side, monkeypatch, factory, why):
    monkeypatch.setattr(broker, "PATIENCE", 0.01)
    greenpool.configure(max_connections=1)
    holder = Holding(greenpool.Pool(factory))
    with open_side(True, global_keyprefix="shop:") as side:
        if why == "the pool is closed":
            greenpool.get_pool(side.keeper.acks).close()
        side.receive("a")[0].ack()
        assert (side.counts(), greenpool.get_pool(side.keeper.acks).stats().created) == ((0, 0, 0), 0)
    holder.finish()


@green
def test_under_timeouts_every_acknowledgement_that_returns_has_been_made(open_side):
    def acknowledge(number):
        for message in messages[number::20]:
            while not message.acknowledged:
                try:
                    with Timeout(0.0001 * 2 ** chance.uniform(0, 10)):
                        message.ack()
                except Timeout:
                    cut.append(message)
            assert not side.admin.hexists("unacked", message.delivery_tag)

    chance, cut = random.Random(3), []
    with open_side(True) as side:
        messages = side.receive(*range(200))
        run_all(20, acknowledge)
        assert cut and side.counts() == (0, 0, 0)
        assert greenpool.get_pool(side.keeper.acks).stats().created > 0
