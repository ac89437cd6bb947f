"""Celery's Redis result backend with and without `install(app)`, as the process that waits for results sees it.

The tests store the results themselves, so that they choose the moment. tests/programs has real workers.
"""

import contextlib
import datetime
import gc
import io
import pickle
import random
import threading
import uuid
import weakref
from unittest import mock

import pytest
import redis
from celery.backends.redis import RedisBackend
from celery.exceptions import ImproperlyConfigured
from celery.exceptions import TimeoutError as TaskTimeout
from kombu.exceptions import EncodeError

import greenpool
from greenpool.adapters.celery import subscriptions
from greenpool.testing import Relay
from tests.support import GREEN, PATIENCE, Task, Timeout, eventually, green, run_all, until_stats
from tests.twins.celery_support import PATIENT_RETRIES, QUICK_RETRIES, Side
from tools import tls
from tools.servers import HOST, Redis, free_port


@pytest.fixture
def twins(redis_server):
    def run(scenario, server=redis_server, **options):
        outcomes = []
        for pooled in (False, True):
            with contextlib.closing(Side(server, pooled, **options)) as side:
                outcomes.append(scenario(side))
        assert outcomes[0] == outcomes[1]
        return outcomes[1]

    return run


@pytest.fixture
def ours(redis_server):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Side(redis_server, True, **options)))


@pytest.fixture(scope="module")
def fragile():
    with Redis() as server:
        yield server


def outcome_of(call, *args, **kwargs):
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("query", ["", "?protocol=2", "?protocol=3", "/3"])
def test_a_result_arrives_before_or_during_the_wait(twins, redis_server, query):
    def scenario(side):
        side.worker = RedisBackend(app=side.worker.app, url=redis_server.url + query)
        early, late = side.finish(side.task.delay(), "early"), side.task.delay()
        waiter = side.waiting_for(late)
        side.finish(late, "x" * 300_000)
        return early.get(timeout=PATIENCE), len(waiter.result()), side.app.AsyncResult(late.id).state

    assert twins(scenario, url=redis_server.url + query) == ("early", 300_000, "SUCCESS")


def test_a_failure_is_raised_or_returned(twins):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        side.finish(result, KeyError("gone"), "FAILURE")
        return repr(waiter.join().error), repr(side.app.AsyncResult(result.id).get(propagate=False))

    assert twins(scenario) == ("KeyError('gone')",) * 2


def test_a_wait_times_out_and_the_next_one_gets_the_result(twins):
    def scenario(side):
        first = outcome_of((result := side.task.delay()).get, timeout=0.01)
        waiter = side.waiting_for(result)
        side.finish(result, 1)
        return first, waiter.result()

    assert twins(scenario) == (TaskTimeout, 1)


def test_forget_removes_the_result_and_its_subscription(twins):
    def scenario(side):
        done, pending = side.finish(side.task.delay(), 1), side.task.delay()
        eventually(lambda: side.subscribers(pending))
        value = done.get(timeout=PATIENCE)
        done.forget()
        pending.forget()
        eventually(lambda: not side.subscribers(pending))
        return value, side.app.AsyncResult(done.id).state

    assert twins(scenario) == (1, "PENDING")


def test_a_result_that_is_dropped_ends_its_subscription(twins):
    def scenario(side):
        results = [side.task.delay()]
        eventually(lambda: side.subscribers(results[0]))
        channel = side.worker.get_key_for_task(results.pop().id)
        gc.collect()
        return eventually(lambda: side.admin.pubsub_numsub(channel)[0][1] == 0)

    assert twins(scenario)


@green
def test_a_group_that_a_greenlet_only_looked_at_leaves_no_subscription(ours):
    side = ours()
    member = side.app.AsyncResult(side.name)

    def look():
        polled = side.app.GroupResult("group", [side.app.AsyncResult(member.id)])
        return eventually(lambda: side.subscribers(member)) and polled.completed_count()

    assert Task(look).result() == 0
    side.finish(member, 1)
    eventually(lambda: gc.collect() >= 0 and not side.subscribers(member))


def test_each_waiter_hears_only_its_own_progress(twins):
    def scenario(side):
        def follow(number):
            heard, result = [], side.task.delay()
            eventually(lambda: side.subscribers(result))
            steps = iter([("SUCCESS", number)])

            def hear(meta):
                if meta["status"] != "PENDING":
                    heard.append((meta["status"], meta["result"]))
                if meta["status"] == "HALF":
                    side.finish(result, *reversed(next(steps)))

            waiter = side.waiting_for(result, on_message=hear)
            side.finish(result, number, "HALF")
            waiter.result()
            return heard

        return run_all(4, follow)

    assert twins(scenario) == [[("HALF", number), ("SUCCESS", number)] for number in range(4)]


def test_a_callback_runs_without_a_waiter_on_greenlets_and_in_the_waiter_on_threads(twins):
    def scenario(side):
        called, result = [], side.task.delay()
        result.then(lambda done: called.append((done.result, threading.get_ident() == here)))
        eventually(lambda: side.subscribers(result))
        side.finish(result, 7)
        if not GREEN:
            other = side.task.delay()
            result.then(lambda _: side.finish(other, None))
            other.get(timeout=PATIENCE)
        return eventually(lambda: called)

    here = threading.get_ident()
    assert twins(scenario) == [(7, not GREEN)]


def test_a_group_yields_results_as_they_come_and_joins_them_in_order(twins):
    def scenario(side):
        order = []
        results, _ = side.join_group([3, 0, 4, 2, 1], callback=lambda _, value: order.append(value))
        results.save()
        return order, side.app.GroupResult.restore(results.id, app=side.app).get(timeout=PATIENCE)

    assert twins(scenario) == ([3, 0, 4, 2, 1], [0, 1, 2, 3, 4])


def test_many_wait_for_one_task_and_one_who_leaves_takes_nothing_from_the_rest(twins):
    def scenario(side):
        result = side.task.delay()
        waiters = [side.waiting_for(Task(side.app.AsyncResult, result.id).result()) for _ in range(2)]
        result.backend.remove_pending_result(result)
        side.finish(result, "all")
        return [waiter.result() for waiter in waiters]

    assert twins(scenario) == ["all"] * 2


@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "STARTED"])
@pytest.mark.parametrize("expires", [1000, None])
def test_what_is_stored_and_published_and_that_a_success_is_never_overwritten(twins, state, expires):
    def scenario(side):
        task_id = uuid.uuid4().hex
        key = side.worker.get_key_for_task(task_id)
        with side.admin.pubsub(ignore_subscribe_messages=True) as channel:
            channel.subscribe(key)
            channel.get_message(timeout=PATIENCE)
            for value, each in ((KeyError() if state == "FAILURE" else 1, state), (2, "SUCCESS"), (3, "SUCCESS")):
                Task(lambda *args: side.app.backend.store_result(*args), task_id, value, each).result()
            side.admin.publish(key, "end")
            published = iter(lambda: channel.get_message(timeout=PATIENCE)["data"], b"end")
            metas = [side.worker.decode(each) | {"date_done": 0, "task_id": 0} for each in published]
        return side.worker.get_result(task_id), round(side.admin.ttl(key), -2), metas

    value, seconds, metas = twins(scenario, result_expires=expires)
    assert (value, len(metas)) == ((1, 1) if state == "SUCCESS" else (2, 2))
    assert seconds == (expires or 0)


def test_a_result_is_stored_for_a_user_who_may_not_run_scripts(twins, redis_server, name):
    def scenario(side):
        side.admin.execute_command("ACL", "SETUSER", name, "on", ">secret", "~*", "&*", "+@all", "-@scripting")
        ids = [uuid.uuid4().hex for _ in range(2)]
        return [side.app.backend.store_result(each, 1, "SUCCESS") and side.worker.get_result(each) for each in ids]

    assert twins(scenario, url=f"redis://{name}:secret@{redis_server.address}") == [1, 1]


def test_a_program_that_patches_how_results_are_stored_is_obeyed(twins, monkeypatch):
    def scenario(side):
        side.app.backend.store_result(task_id := uuid.uuid4().hex, 1, "SUCCESS")
        return side.admin.get(side.worker.get_key_for_task(task_id))

    monkeypatch.setattr(RedisBackend, "set", lambda backend, key, value: backend.client.set(key, "its own"))
    assert twins(scenario) == b"its own"


@pytest.mark.parametrize(
    "target",
    ["redis.StrictRedis", *(f"celery.backends.redis.RedisBackend.{each}" for each in ("client", "_create_client"))],
)
def test_a_mock_in_the_place_of_redis_keeps_the_real_one_untouched(twins, target):
    def scenario(side):
        result = side.finish(side.app.AsyncResult(side.name), "kept")
        with mock.patch(target):
            Task(lambda: side.app.backend.delete(side.worker.get_key_for_task(result.id))).result()
        return result.result

    assert twins(scenario) == "kept"


def test_a_lifetime_that_the_program_assigns_may_be_a_timedelta(twins):
    def scenario(side):
        side.app.backend.expires = datetime.timedelta(seconds=1000)
        side.app.backend.store_result(side.name, 1, "SUCCESS")
        return round(side.admin.ttl(side.worker.get_key_for_task(side.name)), -2)

    assert twins(scenario) == 1000


def test_a_result_that_cannot_be_encoded_raises(twins):
    def scenario(side):
        return outcome_of(side.app.backend.store_result, uuid.uuid4().hex, object(), "SUCCESS")

    assert twins(scenario) is EncodeError


def test_a_setting_changed_after_first_use_reaches_later_greenlets(twins):
    def scenario(side):
        before = side.app.backend.expires
        side.app.conf.result_expires = 5
        return before, Task(lambda: side.app.backend.expires).result()

    assert twins(scenario, result_expires=9) == (9, 5)


def test_a_pickled_result_needs_no_greenpool(twins):
    def scenario(side):
        pickled = pickle.dumps(side.finish(side.task.delay(), 1))
        return b"greenpool" in pickled, pickle.loads(pickled).result

    assert twins(scenario) == (False, 1)


def test_tls_is_verified_for_commands_and_subscriptions(twins, tmp_path_factory):
    port, trusted, other = free_port(), *(tls.issue(tmp_path_factory.mktemp("tls")) for _ in range(2))

    def scenario(side):
        return side.join_group(range(20))[1]

    def refused(side):
        return outcome_of(side.task.delay), outcome_of(side.app.backend.get_state, "id")

    url = f"rediss://{HOST}:{port}/0?ssl_cert_reqs=required&ssl_ca_certs="
    with Redis(*trusted.redis_arguments(port)) as server:
        assert twins(scenario, server, url=url + trusted.ca_file) == list(range(20))
        errors = twins(refused, server, url=url + other.ca_file, result_backend_transport_options=QUICK_RETRIES)
    assert errors[1] is redis.ConnectionError


def test_a_unix_socket_carries_commands_and_subscriptions(twins):
    server = Redis()
    server.arguments += ("--unixsocket", str(path := server.folder / "socket"))
    with server:
        eventually(path.exists)
        assert twins(lambda side: side.join_group([1, 0])[1], server, url=f"redis+socket://{path}") == [0, 1]


def test_a_wait_outlasts_a_restart_of_redis(twins, fragile):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        fragile.stop()
        fragile.start()
        eventually(lambda: side.subscribers(result))
        side.finish(result, "after")
        return waiter.result(), side.finish(side.task.delay(), "next").get(timeout=PATIENCE)

    assert twins(scenario, fragile, result_backend_transport_options=PATIENT_RETRIES) == ("after", "next")


def test_a_result_stored_while_the_subscription_is_down_is_found(twins):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        meta = side.worker.encode({"status": "SUCCESS", "result": "unannounced", "task_id": result.id})
        side.admin.set(side.worker.get_key_for_task(result.id), meta)
        side.admin.client_kill_filter(_type="pubsub")
        return waiter.result()

    assert twins(scenario) == "unannounced"


def test_callers_give_up_on_a_dead_redis_by_the_retry_policy_and_later_ones_work(twins, fragile):
    def scenario(side):
        waiter = side.waiting_for(side.task.delay())
        fragile.stop()
        callers = waiter, Task(side.task.delay), Task(lambda: side.app.backend.store_result("id", 1, "SUCCESS"))
        errors = [type(each.join().error) for each in callers]
        fragile.start()
        return errors, Task(lambda: side.finish(side.task.delay(), 1).get(timeout=PATIENCE)).result()

    errors, value = twins(scenario, fragile, result_backend_transport_options=QUICK_RETRIES)
    assert set(errors) <= {RuntimeError, redis.ConnectionError} and value == 1


@pytest.mark.parametrize("cap", [1, 2])
def test_callers_who_hold_every_place_under_the_cap_send_store_and_read(twins, factory, cap):
    def scenario(side):
        def call(number):
            with pool.lease():
                everybody.wait(PATIENCE)
                result = side.task.delay()
                everybody.wait(PATIENCE)
                side.app.backend.store_result(result.id, number, "SUCCESS")
                return result.get(timeout=PATIENCE)

        return run_all(cap, call, PATIENCE)

    greenpool.configure(max_connections=cap)
    pool, everybody = greenpool.Pool(factory), threading.Barrier(cap)
    assert twins(scenario) == list(range(cap))


def test_a_subscription_leaves_the_only_place_under_the_cap_to_commands(twins):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        side.finish(result, 1)
        return waiter.result()

    greenpool.configure(max_connections=1)
    assert twins(scenario) == 1


def test_a_stall_within_the_socket_timeout_uses_up_no_retries(twins, fragile, monkeypatch):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        side.admin.client_pause(2000)
        side.finish(result, "after")
        return waiter.result()

    monkeypatch.setattr(subscriptions, "SILENCE", 0.15)
    assert twins(scenario, fragile, result_backend_transport_options=QUICK_RETRIES) == "after"


def test_a_user_who_may_not_subscribe_is_told_so(twins, redis_server, name):
    def scenario(side):
        side.admin.execute_command("ACL", "SETUSER", name, "on", ">secret", "~*", "+@all", "resetchannels")
        return outcome_of(lambda: side.task.delay().get(timeout=PATIENCE))

    assert twins(scenario, url=f"redis://{name}:secret@{redis_server.address}") is redis.exceptions.NoPermissionError


@pytest.mark.parametrize("thread_safe", [False, True])
@green
def test_many_callers_get_their_own_results_on_few_sockets(ours, thread_safe):
    side, results, count = ours(result_backend_thread_safe=thread_safe), {}, 300

    def call(number):
        results[number] = side.task.delay()
        return results[number].get(timeout=60)

    callers = [Task(call, number) for number in range(count)]
    eventually(lambda: len(results) == count and all(map(side.subscribers, results.values())), timeout=60)
    assert 1 <= side.sockets() <= 31
    for number in random.Random(1).sample(range(count), count):
        side.finish(results[number], number)
    assert [caller.result(60) for caller in callers] == list(range(count))
    eventually(lambda: not any(map(side.subscribers, results.values())))
    assert side.sockets() <= 31


@pytest.mark.parametrize("method", ["disconnect", "close"])
def test_a_caller_who_disconnects_its_backend_cuts_nobody_else_off(twins, method):
    def scenario(side):
        waiter = side.waiting_for(result := side.task.delay())
        popper = Task(lambda: side.app.backend.client.blpop(side.name, PATIENCE))
        eventually(lambda: any(each["cmd"] == "blpop" for each in side.admin.client_list()))
        Task(lambda: getattr(side.app.backend.client.connection_pool, method)()).result()
        side.admin.rpush(side.name, "popped")
        side.finish(result, 1)
        return popper.result()[1], waiter.result()

    assert twins(scenario) == (b"popped", 1)


def test_a_prefix_that_is_changed_after_the_first_wait_is_obeyed(twins):
    def scenario(side):
        side.finish(side.task.delay(), 1).get(timeout=PATIENCE)
        side.app.backend.task_keyprefix = side.worker.task_keyprefix = b"changed-"
        waiter = side.waiting_for(result := side.task.delay())
        side.finish(result, 2)
        return waiter.result()

    assert twins(scenario) == 2


def test_a_program_that_drains_by_itself_meets_each_message_and_each_error_once(twins):
    def scenario(side):
        def hear(meta):
            heard.append(1 / meta["result"])

        def drain():
            with contextlib.suppress(ZeroDivisionError):
                return consumer.drain_events(timeout=0.01)
            heard.append("raised")

        heard, consumer, result = [], side.app.backend.result_consumer, side.task.delay()
        eventually(lambda: side.subscribers(result))
        drain()
        for number in (0, 1):
            side.finish(result, number, "PROGRESS")
        consumer.on_message = hear
        eventually(lambda: drain() or 1 in heard)
        drain()
        return heard

    assert twins(scenario) == ["raised", 1]


if not GREEN:

    def test_a_thread_that_disconnects_its_backend_leaves_no_socket_and_can_go_on(twins):
        def scenario(side):
            for number in range(2):
                assert side.finish(side.task.delay(), number).get(timeout=PATIENCE) == number
                side.app.backend.client.connection_pool.disconnect()
                eventually(lambda: not side.sockets())

        twins(scenario)

    def test_a_client_that_the_program_assigns_carries_its_subscriptions(twins, fragile):
        def scenario(side):
            side.app.AsyncResult(side.name).forget()
            with redis.Redis.from_url(fragile.url) as other:
                side.app.backend.client = other
                result = side.task.delay()
                return eventually(other.pubsub_channels) == [side.worker.get_key_for_task(result.id)]

        assert twins(scenario)

    def test_each_thread_waits_on_a_socket_of_its_own_which_goes_with_it(twins):
        def scenario(side):
            def subscribers():
                return sum(each["name"] == side.name for each in side.admin.client_list(_type="pubsub"))

            def call(number):
                result, unfinished = side.task.delay(), side.task.delay()
                eventually(lambda: side.subscribers(unfinished))
                everybody.wait(PATIENCE)
                seen = subscribers()
                everybody.wait(PATIENCE)
                return seen, side.finish(result, number).get(timeout=PATIENCE)

            outcomes = run_all(3, call)
            consumers = [weakref.ref(each.result_consumer) for each in side.backends if each is not side.app.backend]
            side.backends.clear()
            eventually(lambda: gc.collect() >= 0 and not any(each() for each in consumers))
            return outcomes, eventually(lambda: not subscribers())

        everybody = threading.Barrier(3)
        assert twins(scenario) == ([(3, 0), (3, 1), (3, 2)], True)


@green
def test_a_subscription_that_is_ended_while_it_is_being_made_does_not_stay(ours, monkeypatch):
    side, add = ours(), subscriptions.Subscriptions.add
    ended, later = side.app.AsyncResult(side.name), side.app.AsyncResult(f"{side.name}-later")

    def end_first(shared, subscription):
        ended.forget()
        add(shared, subscription)

    monkeypatch.setattr(subscriptions.Subscriptions, "add", end_first)
    for result in (ended, later):
        side.app.backend.on_task_call(None, result.id)
    eventually(lambda: side.subscribers(later))
    assert not side.subscribers(ended)


@green
def test_a_result_stored_before_the_subscription_reaches_the_server_is_found(ours, monkeypatch):
    held, send = [], redis.Connection.send_packed_command

    def hold_back(connection, command, check_health=True):
        if b"\r\nSUBSCRIBE" not in b"".join(command):
            return send(connection, command, check_health)
        held.append(lambda: connection._sock.sendall(b"".join(command)))

    monkeypatch.setattr(redis.connection.AbstractConnection, "send_packed_command", hold_back)
    side, looked = ours(), threading.Event()
    waiter = Task((result := side.task.delay()).get, timeout=PATIENCE, on_interval=looked.set)
    assert looked.wait(PATIENCE)
    side.finish(result, "missed")
    held.pop()()
    assert waiter.result() == "missed"


@pytest.mark.parametrize("when", ["subscribed", "connecting"])
@green
def test_a_subscription_socket_that_goes_silent_is_replaced(ours, redis_server, monkeypatch, when):
    monkeypatch.setattr(subscriptions, "SILENCE", 0.3)
    with Relay(redis_server.port) as relay:
        side = ours(url=f"redis://{HOST}:{relay.port}", result_backend_transport_options=PATIENT_RETRIES)
        if when == "subscribed":
            waiter = side.waiting_for(result := side.task.delay())
            pools_of(side)[0].clear()
            relay.forget()
        else:
            relay.go_silent()
            waiter = Task((result := side.app.AsyncResult(side.name)).get, timeout=PATIENCE)
            eventually(lambda: (pool := result.backend.connections._listening) and pool.stats().closed)
            relay.come_back()
        side.finish(result, "unheard")
        assert waiter.result() == "unheard"


@green
def test_nested_timeouts_cross_no_results_and_leave_nothing_behind(ours):
    side, chance, counts = ours(), random.Random(2), {"results": 0, "timeouts": 0}

    def round_trip():
        token, backend = uuid.uuid4().hex, side.app.backend
        backend.on_task_call(None, token)
        result = side.app.AsyncResult(token)
        stores.append(Task(lambda: side.app.backend.store_result(token, token, "SUCCESS")))
        assert result.get(timeout=PATIENCE) == token
        counts["results"] += 1

    def call(_):
        while min(counts.values()) < 200:
            limit = 0.0005 * 2 ** chance.uniform(0, 9)
            try:
                with Timeout(limit * chance.uniform(1, 1.1)), Timeout(limit):
                    round_trip()
            except Timeout:
                counts["timeouts"] += 1

    stores = []
    run_all(20, call)
    for store in stores:
        store.result()
    eventually(lambda: gc.collect() >= 0 and not any(pool.stats().in_use for pool in pools_of(side)))
    assert side.sockets() <= 31
    round_trip()


def pools_of(side):
    commands = greenpool.get_pool(side.app.backend.client)
    return [commands, side.app.backend.connections._listening] if GREEN else [commands]


@green
def test_both_pools_take_the_suffix_and_count_under_the_cap(ours):
    greenpool.configure(max_connections=3)
    side = ours(settings={"suffix": "results", "max_size": 7, "min_size": 1})
    waiter = side.waiting_for(result := side.task.delay())
    run_all(30, lambda number: side.app.backend.store_result(f"{side.name}-{number}", 1, "SUCCESS"))
    commands, listening = pools_of(side)
    assert (commands.settings.max_size, listening.stats().in_use) == (7, 1)
    greenpool.report(report := io.StringIO())
    assert all("results" in pool.name and pool.name in report.getvalue() for pool in (commands, listening))
    assert side.sockets() <= 3
    side.finish(result, 1)
    assert waiter.result() == 1


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 30), ({"redis_max_connections": 1}, 1), ({"redis_max_connections": 1, "settings": {"max_size": 4}}, 4)],
)
def test_the_size_comes_from_install_or_else_from_celerys_setting(ours, options, size):
    side = ours(**options)
    waiter = side.waiting_for(result := side.task.delay())
    side.finish(result, 1)
    assert (waiter.result(), pools_of(side)[0].settings.max_size) == (1, size)


@green
def test_an_idle_subscription_socket_goes_back_to_its_pool_and_is_used_again(ours):
    side = ours()
    for number in range(2):
        assert side.finish(side.task.delay(), number).get(timeout=PATIENCE) == number
        until_stats(pools_of(side)[1], in_use=0, idle=1, created=1)


@green
def test_a_wait_that_timed_out_is_unsubscribed_with_its_greenlet_but_a_callback_is_not(ours):
    side, called = ours(), []
    ids = [side.app.AsyncResult(uuid.uuid4().hex) for _ in range(2)]

    def give_up(task_id, callback):
        result = side.app.AsyncResult(task_id)
        if callback:
            result.then(lambda done: called.append(done.result))
        with contextlib.suppress(TaskTimeout):
            result.get(timeout=1e-9)

    run_all(2, lambda number: give_up(ids[number].id, number))
    eventually(lambda: gc.collect() >= 0 and [side.subscribers(each) for each in ids] == [0, 1])
    side.finish(ids[1], "called")
    assert eventually(lambda: called) == ["called"]


def test_the_backend_works_on_after_close_all(ours):
    side = ours()
    waiter = side.waiting_for(result := side.task.delay())
    closed = pools_of(side)
    greenpool.close_all()
    assert {pool.stats().open for pool in closed} == {0}
    side.finish(result, 1)
    assert waiter.result() == side.app.AsyncResult(result.id).result == 1


def test_other_backends_and_an_app_that_opts_out_are_left_alone(ours, redis_server):
    assert type(ours(settings={"pool_results": False}).app.backend) is RedisBackend
    assert type(ours(url=f"{__name__}.OwnBackend+{redis_server.url}").app.backend) is OwnBackend
    assert type(ours(url="cache+memory://").app.backend).__name__ == "CacheBackend"


class OwnBackend(RedisBackend):
    pass


@pytest.mark.parametrize(
    "settings", [{"max_sise": 1}, {"max_size": "many"}, {"min_size": 3, "max_size": 2}, {"pool_acks": "no"}], ids=str
)
def test_a_bad_setting_is_named_at_once(ours, settings):
    with pytest.raises(ImproperlyConfigured, match=next(iter(settings))):
        ours(settings=settings)
