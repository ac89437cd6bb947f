import dataclasses
import functools
import gc
import smtplib
import weakref
from datetime import datetime, timedelta
from ipaddress import ip_address

import pytest

import greenpool
from greenpool import Pool, PoolClosed, get_pool
from tests.support import Factory, eventually, lease_once, run_all, run_program


class Client:
    def __init__(self, host="localhost", password=None, extra=None):
        self.host, self.closed = host, False

    def close(self):
        self.closed = True


def test_equal_options_give_the_same_pool():
    pool = get_pool(Client, host="a", extra={"x": [1], "y": 2}, max_size=20)
    assert (
        get_pool(Client, max_size=" 20\n", extra={"y": 2, "x": [1]}, host="a", max_idle=timedelta(minutes=10)) is pool
    )
    assert lease_once(pool).host == "a"
    assert set(run_all(20, lambda _: get_pool(Client, host="b"))) == {get_pool(Client, host="b")}


def test_every_difference_gives_another_pool():
    suffixes = [None, "", "1", 1, 1.0, "a", "A", '"a"', {}, {"a": 1}, {"a": "1"}, {"a": True}, "a\nb"]
    pools = [get_pool(Client, suffix=suffix) for suffix in suffixes]
    pools += [get_pool(Client, extra=extra) for extra in (1, "1", 1.0, True, b"1", [1], (1,), {1})]
    pools += [get_pool(Client, max_size=3), get_pool(Client, check=id), get_pool(Client, reset=id)]
    assert len({pool.key for pool in pools}) == len(set(pools)) == len(pools)
    assert all(pool.key.isprintable() and pool.name.isprintable() for pool in pools)


def test_the_key_is_a_digest_and_then_the_suffix():
    plain, suffixed = get_pool(smtplib.SMTP, host="mail"), get_pool(smtplib.SMTP, host="mail", suffix="bulk")
    assert suffixed.key == plain.key + "#bulk"
    assert suffixed.name == "smtplib.SMTP#bulk"
    assert set(greenpool.stats()) == {plain.key, suffixed.key}


def test_names_are_equal_in_every_process_but_keys_cannot_be_guessed():
    pool = get_pool(smtplib.SMTP, host="mail", suffix={"token": "hunter2"})
    name, key = run_program(
        """
        import smtplib, greenpool
        pool = greenpool.get_pool(smtplib.SMTP, host="mail", suffix={"token": "hunter2"})
        print(pool.name, pool.key)
        """
    ).split()
    assert name == pool.name
    assert key != pool.key
    assert "hunter2" not in name + key


def test_passwords_tell_pools_apart_and_show_nowhere():
    pools = [get_pool(Client, password=password) for password in ("hunter2", "hunter3")]
    pools.append(Pool(functools.partial(Client, password="hunter4")))
    assert pools[0] is not pools[1]
    assert "hunter" not in repr([(pool, pool.key, pool.name, pool.client) for pool in pools] + [greenpool.stats()])


def test_a_secret_that_masks_its_repr_still_counts():
    class Masked(str):
        def __repr__(self):
            return "***"

    assert get_pool(Client, password=Masked("a")) is not get_pool(Client, password=Masked("b"))


def test_a_persistent_pool_stays_for_its_connections():
    first = lease_once(get_pool(Client))
    with get_pool(Client):
        pass
    gc.collect()
    assert lease_once(get_pool(Client)) is first


def test_keys_that_nobody_uses_do_not_pile_up():
    for number in range(300):
        get_pool(Client, suffix=number)
    assert not greenpool.stats()
    lease_once(get_pool(Client, max_idle=0.01))
    used = weakref.ref(get_pool(Client, max_idle=0.01))
    assert len(greenpool.stats()) == 1
    eventually(lambda: not greenpool.stats())
    assert used() is None


def test_a_pool_that_slept_wakes_as_the_same_pool():
    pool = get_pool(Client, max_idle=0.01)
    lease_once(pool)
    eventually(lambda: pool.asleep)
    assert not lease_once(pool).closed
    assert get_pool(Client, max_idle=0.01) is pool
    assert pool.stats().created == 2


def test_a_callable_that_is_passed_again_finds_its_pool():
    factories = [Factory() for _ in range(30)]
    first = lease_once(get_pool(factories[0]))
    assert lease_once(get_pool(factories[0])) is first
    rounds = [[lease_once(get_pool(factory.__call__)) for factory in factories] for _ in range(3)]
    assert rounds[1] == rounds[2]


def test_objects_without_a_hash_count_by_equality():
    @dataclasses.dataclass
    class Config:
        level: int

    pool = get_pool(Client, extra=Config(1))
    assert get_pool(Client, extra=Config(1)) is pool is not get_pool(Client, extra=Config(2))


def test_callables_made_anew_in_each_call_leak_nothing(factory):
    gc.disable()
    try:
        for _ in range(200):
            lease_once(get_pool(lambda: factory()))
        eventually(lambda: len(factory.live) <= 8)
        assert len(greenpool.stats()) <= 8
        assert factory.most_live < 50
    finally:
        gc.enable()


def test_a_pool_that_is_not_persistent_is_new_and_closes_with_its_block():
    with get_pool(Client, persistent=False) as pool:
        assert pool is not get_pool(Client, persistent=False) is not get_pool(Client)
        client = lease_once(pool)
    assert client.closed


def test_a_closed_pool_leaves_the_table():
    pool = get_pool("mongodb://localhost:1")
    pool.close()
    assert get_pool("mongodb://localhost:1") is not pool
    with pytest.raises(PoolClosed):
        pool.current()


def test_get_pool_finds_the_pool_behind_a_client():
    pool = get_pool(Client)
    assert get_pool(pool.client) is pool
    with pytest.raises(TypeError, match="no options"):
        get_pool(pool.client, max_size=3)


@pytest.mark.parametrize(
    ("target", "options", "error", "named"),
    [
        ("nosuch://user:hunter2@host", {}, ValueError, "nosuch"),
        ("user:hunter2@host", {}, ValueError, "scheme"),
        (42, {}, TypeError, "int"),
        (Client, {"max_sise": 3, "password": "hunter2"}, TypeError, "max_sise.*max_size"),
        (Client, {"max_size": -1}, ValueError, "max_size"),
        (Client, {"max_size": 2.5}, ValueError, "max_size"),
        (Client, {"max_size": True}, TypeError, "max_size"),
        (Client, {"max_size": "hunter2"}, ValueError, "max_size"),
        (Client, {"min_size": 11}, ValueError, "min_size"),
        (Client, {"max_connecting": 0}, ValueError, "max_connecting"),
        (Client, {"acquire_timeout": float("nan")}, ValueError, "acquire_timeout"),
        (Client, {"check": "hunter2"}, TypeError, "check"),
        (Client, {"suffix": ["hunter2"]}, TypeError, "suffix.*list"),
        (Client, {"suffix": float("nan")}, ValueError, "suffix"),
        (Client, {"persistent": "no"}, TypeError, "persistent"),
    ],
)
def test_bad_input_is_named_shows_no_secret_and_leaves_nothing(target, options, error, named):
    with pytest.raises(error, match=named) as caught:
        get_pool(target, **options)
    assert "hunter2" not in str(caught.value)
    assert not greenpool.stats()


def test_a_pool_of_ones_own_refuses_an_unknown_setting():
    with pytest.raises(TypeError, match="did you mean 'max_size'"):
        Pool(Client, maxsize=3)


def test_changing_an_argument_later_changes_no_pool():
    config = {"users": ["ann"]}
    pool = get_pool(dict, config=config)
    config["users"][0] = "bob"
    assert get_pool(dict, config=config) is not pool
    assert lease_once(pool) == {"config": {"users": ["ann"]}}


def test_times_of_one_day_are_distinct():
    assert get_pool(dict, at=datetime(2027, 1, 4, 9)) is not get_pool(dict, at=datetime(2027, 1, 4, 17))


def test_keys_with_value_objects_keep_their_connections(factory):
    for number in [*range(20)] * 2:
        lease_once(get_pool(factory, suffix={"network": ip_address(number)}))
    assert len(factory.made) == 20
