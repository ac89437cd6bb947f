"""A signal handler's exception at each point of the accounting, one point a trial."""

import dis
import functools
import gc
import itertools
import signal
import sys
from pathlib import Path

import greenlet
import pytest

import greenpool
from greenpool import Pool, scope
from tests.support import Factory, Holding, Task, lease_once, queue_up, until_stats

SOURCE = str(Path(greenpool.__file__).parent)


class TimeLimit(Exception):
    pass


@pytest.fixture(autouse=True)
def handler():
    def handle(*_):
        raise TimeLimit

    earlier = signal.signal(signal.SIGUSR1, handle)
    yield
    signal.signal(signal.SIGUSR1, earlier)


@functools.cache
def checkpoints(code):
    """Where CPython runs signal handlers, besides a function's start: after a call, and as a loop turns."""
    bytecode = dis.Bytecode(code)

    def handler(instruction):
        return next(
            (each.target for each in bytecode.exception_entries if each.start <= instruction.offset < each.end), None
        )

    # A trace function runs before an instruction, so the one after a call must stand in for it.
    return {
        second.offset if first.opname != "JUMP_BACKWARD" else first.offset
        for first, second in itertools.pairwise(bytecode)
        if first.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "JUMP_BACKWARD")
        and handler(first) == handler(second)
    }


def raise_at(point, work):
    """Run `work`, raising at its `point`-th checkpoint in greenpool. Returns where, or None if it has no more."""
    counter, places, own = itertools.count(), [], greenlet.getcurrent()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE) or greenlet.getcurrent() is not own:
            return None
        frame.f_trace_opcodes = True
        is_generator = frame.f_code.co_flags & 0x20  # closing one is a finalizer, whose exceptions Python drops
        reached = (event == "call" and not is_generator) or (
            event == "opcode" and frame.f_lasti in checkpoints(frame.f_code)
        )
        if reached and next(counter) == point:
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)
        return trace

    caught = False
    with scope():
        try:
            sys.settrace(trace)
            work()
        except TimeLimit:
            caught = True
        finally:
            sys.settrace(None)
    return places[0] if places else None, caught


def nested_blocks(pool):
    with pool.lease(), pool.lease():
        pass


def current_in_a_scope(pool):
    with scope():
        pool.current()
        lease_once(pool)


def a_block_that_fails(pool):
    try:
        with pool.lease():
            raise KeyError
    except KeyError:
        pass


def a_hand_over(pool):
    with pool.lease():
        trace = sys.gettrace()
        sys.settrace(None)
        waiter = queue_up(pool)
        waiters.append(waiter)
        sys.settrace(trace)


def a_wait_for_a_new_connection(pool):
    pool.clear()
    lease_once(pool)


def a_checkout(pool):
    pool.checkout().release()


waiters = []
WORK = [nested_blocks, current_in_a_scope, a_block_that_fails, a_hand_over, a_wait_for_a_new_connection, a_checkout]


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("reset", [None, lambda _: None], ids=["plain", "with reset"])
def test_no_slot_is_lost_and_none_is_lent_twice(work, reset):
    factory = Factory()
    pool = Pool(factory, max_size=1, reset=reset, acquire_timeout=4)
    lease_once(pool)
    for point in itertools.count():
        gc.disable()
        try:
            place, caught = raise_at(point, functools.partial(work, pool))
        finally:
            gc.enable()
        if place is None:
            break
        gc.collect(0)
        while waiters:
            waiters.pop().result()
        try:
            holder = Holding(pool)
            assert not holder.client.closed and len(factory.live) == 1
            assert isinstance(Task(lease_once, pool, timeout=0).join().error, greenpool.PoolTimeout)
            holder.finish()
            until_stats(pool, in_use=0, waiting=0, open=1, timeout=4)
            assert caught
        except AssertionError as failure:
            failure.add_note(f"raised at {place}")
            raise
    assert point > 15 and factory.most_live == 1
