"""Work that must not grow with the number of keys or connections. Each test counts calls, not time."""

from tests.support import run_program


def test_min_size_beyond_the_limit_on_open_files_makes_no_reconnects():
    output = run_program(
        """
        import logging, resource, sys, greenpool
        from tests.support import Factory, eventually, lease_once
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        logging.basicConfig(stream=sys.stdout)
        factory = Factory()
        pools = [greenpool.get_pool(factory, suffix=number, min_size=10) for number in range(50)]
        for pool in pools:
            pool.wait_ready()
        # Its connection closes at a sweep, which would have trimmed the others too.
        for _ in range(2):
            witness = greenpool.Pool(Factory(), max_idle=0.5)
            lease_once(witness)
            eventually(lambda: witness.stats().closed)
        assert 400 <= len(factory.made) <= 410, len(factory.made)
        """,
        runtime="gevent",
    )
    assert output.count("min_size is not kept") == 1


def test_keys_that_wait_at_the_cap_are_not_ticked_and_still_time_out():
    run_program(
        """
        import greenpool
        from greenpool._core.local import LocalPool
        from greenpool._core.upkeep import Upkeep
        from greenpool.settings import StallTimeout
        from tests.support import Factory, Task, lease_once
        visits = []

        def counted(method):
            return lambda self, now: visits.append(None) or method(self, now)

        Upkeep.tick, LocalPool.tend = counted(Upkeep.tick), counted(LocalPool.tend)
        greenpool.configure(max_connections=1)
        factory = Factory()
        with greenpool.Pool(factory).lease():
            pools = [greenpool.Pool(factory, acquire_timeout=StallTimeout(3)) for _ in range(300)]
            errors = {type(task.join().error) for task in [Task(lease_once, pool) for pool in pools]}
        assert errors == {greenpool.PoolTimeout}
        assert len(visits) < 300 * 15, len(visits)
        """,
        runtime="gevent",
    )


def test_the_child_of_a_subprocess_call_looks_at_no_connection_unless_it_uses_the_pool():
    output = run_program(
        """
        import os, subprocess, greenpool
        from tests.support import lease_once

        class Client:
            def __init__(self):
                self.pid = os.getpid()

            def fileno(self):
                os.write(1, b"looked ")

        pool = greenpool.Pool(Client)
        lease_once(pool)
        subprocess.run(["true"], check=True)
        os.write(1, b"ran ")
        subprocess.run(["true"], preexec_fn=lambda: os.write(1, b"%d" % pool.stats().open), check=True)
        """,
        runtime="gevent",
    )
    assert output == "ran looked 0"


def test_close_all_does_not_wait_for_a_connect_in_a_hub_that_its_thread_has_left():
    run_program(
        """
        import contextlib, time, gevent, greenpool
        from greenpool.runtime import thread
        from tests.support import eventually, lease_once
        pool, left, never = greenpool.Pool(lambda: gevent.sleep(60)), [], thread.allocate_lock()

        def visit():
            with contextlib.suppress(greenpool.PoolTimeout):
                lease_once(pool, timeout=0.05)
            left.append(never.acquire())
            never.acquire()

        thread.start_new_thread(visit, ())
        eventually(lambda: left)
        assert pool.stats().connecting == 1
        began = time.monotonic()
        greenpool.close_all(timeout=30)
        assert time.monotonic() - began < 10
        """,
        runtime="gevent",
    )
