"""Which code counts as inside a block or a scope."""

import contextlib
import gc
import signal
import sys

import pytest

from greenpool import Pool, get_pool, scope
from tests.support import Holding, Task, Timeout, eventually, green, lease_once, pause, until_stats


def generate(pool):
    with pool.lease() as connection:
        yield connection


@contextlib.contextmanager
def delegating(pool):
    yield from generate(pool)


class ByHand:
    def __init__(self, pool):
        self.lease = pool.lease()

    def begin(self):
        return self.lease.__enter__()

    def __enter__(self):
        return self.begin()

    def __exit__(self, *exception):
        return self.lease.__exit__(*exception)


class ByStack(ByHand):
    def begin(self):
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(self.lease)
            self.lease = stack.pop_all()
        return connection


WRAPPERS = [Pool.lease, contextlib.contextmanager(generate), delegating, ByHand, ByStack]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_block_is_joined(factory, wrap):
    pool = Pool(factory)
    for _ in range(20):  # the interpreter specialises the calls after a few turns
        with wrap(pool) as connection:
            assert pool.current() is lease_once(pool) is connection
    assert pool.stats().in_use == 0


def enter(stack, block):
    return stack.enter_context(block)


@pytest.mark.parametrize("wrap", WRAPPERS[:4])
def test_a_block_on_an_exit_stack_is_joined(factory, wrap):
    pool = Pool(factory)
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(wrap(pool)) is lease_once(pool)
    with contextlib.ExitStack() as stack:
        assert enter(stack, wrap(pool)) is lease_once(pool)
    with contextlib.ExitStack() as stack:
        assert {*(stack.enter_context(wrap(each)) for each in [pool])} == {lease_once(pool)}


def test_a_block_that_was_moved_off_its_stack_is_not_joined(factory):
    pool = Pool(factory)
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(pool.lease())
        elsewhere = stack.pop_all()
    assert lease_once(pool) is not connection
    elsewhere.close()


@pytest.mark.parametrize("wrap", WRAPPERS[:4])
def test_a_block_that_is_dropped_comes_back_closed(factory, wrap):
    connection = Task(enter, contextlib.ExitStack(), wrap(Pool(factory))).result()
    eventually(lambda: gc.collect() >= 0 and connection.closed)


def test_a_signal_handler_or_finalizer_joins_no_block_that_it_cuts_into(factory):
    pool, theirs = Pool(factory), []

    def intrude(*_):
        with pool.lease() as connection:
            theirs.append((connection, lease_once(pool)))

    class Finalized:
        def __del__(self):
            intrude()

    earlier = signal.signal(signal.SIGUSR1, intrude)
    try:
        with pool.lease() as mine:
            signal.raise_signal(signal.SIGUSR1)
            Finalized()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert [mine is not outer is inner for outer, inner in theirs] == [True, True]


@pytest.mark.parametrize("block", ["lease", "scope"])
def test_a_block_whose_end_was_cut_short_is_not_joined_by_the_next_turn_of_its_loop(factory, block):
    pool, used = Pool(factory, max_size=1), []

    def cut_the_end_short(frame, event, _):
        if frame.f_code.co_name == "__exit__":
            raise KeyError

    for turn in range(2):
        try:
            with pool.lease() if block == "lease" else scope():
                used.append(pool.current())
                sys.settrace(None if turn else cut_the_end_short)
        except KeyError as error:
            used.append(error)  # which keeps its frames
    assert used[0].closed and isinstance(used[1], KeyError) and used[2] is not used[0]
    assert pool.stats().in_use == 0


def test_what_a_generator_takes_in_its_scope_is_its_own(factory):
    pool = Pool(factory)

    def dependency():
        with scope():
            yield pool.current()
            yield pool.current()

    first, second = dependency(), dependency()
    own = [next(first), next(second), lease_once(pool)]
    assert len(set(own)) == 3 and [*first, *second] == own[:2]
    assert pool.stats().in_use == 0


def test_a_decorated_generators_end_takes_nothing_from_its_consumer(factory):
    pool = Pool(factory)

    @scope
    def numbers():
        yield from range(2)

    assert {pool.current() for _ in numbers()} == {pool.current()} and pool.stats().in_use == 1


def test_a_fixtures_scope_covers_the_test(factory):
    pool = Pool(factory)

    def fixture():
        with scope():
            yield

    for _ in fixture():
        mine = pool.current()
        with scope():
            assert pool.current() is lease_once(pool) is mine
    assert pool.stats().idle == 1


def test_a_generator_keeps_what_it_took_while_resumed_in_a_later_scope(factory):
    pool = Pool(factory)

    @scope
    def work():
        yield
        yield pool.current()

    next(generator := work())
    with scope():
        its_own = next(generator)
    other = Holding(pool)
    assert other.client is not its_own
    other.finish()
    assert list(generator) == []
    until_stats(pool, in_use=0)


def test_a_new_keys_first_lease_keeps_its_pool(factory):
    with get_pool(factory).lease() as connection:
        pass
    assert lease_once(get_pool(factory)) is connection


@green
def test_a_checkout_that_another_greenlet_releases_may_have_been_interrupted_there(factory):
    loan = Pool(factory).checkout()

    def use():
        with Timeout(0.001, False):
            pause(30)
        loan.release()

    Task(use).result()
    eventually(lambda: loan.client.closed)
