"""Programs that change the clock, use signals, or run from a clone."""

import subprocess
import sys

import pytest

from tests.support import ROOT, run_program
from tools.runtimes import RUNTIMES

FROZEN = """
    import io, freezegun, pytest, greenpool
    from tests.support import Holding, eventually, lease_once

    lease_once(earlier := greenpool.Pool(io.StringIO))
    with freezegun.freeze_time("2099-01-01"):
        pool = greenpool.Pool(io.StringIO, max_size=1, acquire_timeout=0.05, max_idle=0.2)
        holder = Holding(pool)
        pytest.raises(greenpool.PoolTimeout, lease_once, pool)
        greenpool.runtime.current_hub().pause(0.3)  # the housekeeper reads the clock
    pytest.raises(greenpool.PoolTimeout, lease_once, pool)
    holder.finish()
    eventually(lambda: pool.stats().closed)
"""


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_frozen_clock_stops_neither_timeouts_nor_upkeep(runtime):
    run_program(FROZEN, runtime=runtime)


SIGNALS = """
    import signal, sys, threading, pymongo, greenpool
    from greenpool._runtime.native import is_locked

    client = (greenpool if sys.argv[2] == "greenpool" else pymongo).MongoClient(sys.argv[1])
    things, answers, stop = client.db.things, [], threading.Event()
    things.replace_one({"_id": 1}, {}, upsert=True)

    def work():
        while not stop.is_set():
            assert things.find_one(1)

    def handler(*_):
        answers.append(things.find_one(1))

    def signal_at_each_call_under_the_lock(frame, event, _):
        if event == "call" and is_locked() and len(answers) < 20:
            signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, handler)
    threads = [threading.Thread(target=work) for _ in range(16)]
    for thread in threads:
        thread.start()
    sys.settrace(signal_at_each_call_under_the_lock)
    while len(answers) < 20:
        assert things.find_one(1)
        if sys.argv[2] == "plain":
            signal.raise_signal(signal.SIGALRM)
    sys.settrace(None)
    stop.set()
    for thread in threads:
        thread.join()
    assert answers == [{"_id": 1}] * 20
    if sys.argv[2] == "greenpool":
        from tests.support import eventually
        eventually(lambda: greenpool.get_pool(client).stats().in_use == 0)
        greenpool.close_all()
        stats = greenpool.get_pool(client).stats()
        assert stats.created == stats.closed
"""


@pytest.mark.parametrize("contender", ["plain", "greenpool"])
def test_a_signal_handler_can_use_the_client(mongo, contender):
    run_program(SIGNALS, mongo.url, contender, runtime="threads")


def test_the_package_is_whole_in_a_clone():
    source = """if True:
        import io, greenpool
        assert greenpool.adapters.wsgi.Middleware and not hasattr(greenpool.adapters, "nothing")
        with greenpool.Pool(io.StringIO).lease():
            print(greenpool.adapters.__file__)"""
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True).startswith(str(ROOT))
