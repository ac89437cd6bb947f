import pytest

import greenpool
from greenpool import Pool, get_pool
from greenpool import runtime as native
from tests.support import Factory, eventually, green, lease_once, run_program, until_stats


def test_importing_patches_nothing_and_loads_no_driver():
    run_program(
        """
        import sys
        import greenpool
        pool = greenpool.Pool(object)
        with greenpool.scope():
            pass
        assert not {"ssl", "pymongo", "gevent", "eventlet"} & set(sys.modules)
        assert not greenpool.runtime.all_hubs()
        greenpool.MongoClient
        assert "pymongo" in sys.modules
        """,
        runtime="threads",
    )


def test_close_all_leaves_no_greenlet_or_thread_and_the_table_works_again():
    run_program(
        """
        import greenlet, greenpool
        from tests.support import Factory, eventually, lease_once, pause, running

        pause(0.001)
        before, factory = running(), Factory()
        pools = [greenpool.get_pool(factory, min_size=2), greenpool.Pool(factory)]
        for pool in pools:
            pool.current()
        assert running() != before
        greenpool.close_all()
        assert not factory.live and not greenpool.stats() and greenlet.gettrace() is None
        eventually(lambda: running() == before, timeout=0.09 if greenpool.runtime.current_hub().thread else 10)
        assert not lease_once(greenpool.get_pool(factory, min_size=2)).closed
        """
    )


def test_close_all_works_in_an_atexit_hook():
    printed = run_program(
        """
        import atexit, greenpool
        pool = greenpool.Pool(object, close=lambda _: print("closed"))
        pool.current()
        atexit.register(greenpool.close_all)
        """
    )
    assert printed == "closed\n"


def test_open_pools_do_not_keep_a_gevent_hub_running():
    run_program(
        """
        import gevent, greenpool
        pool = greenpool.Pool(object)
        pool.current()
        assert gevent.wait(timeout=20)
        """,
        runtime="gevent",
    )


@pytest.mark.parametrize("runtime", ["gevent", "eventlet"])
def test_the_runtime_is_chosen_at_first_use_and_again_after_late_patching(runtime):
    run_program(
        """
        import sys, greenpool, tools.runtimes
        unused, used = greenpool.Pool(object, max_size=1), greenpool.Pool(object, max_size=1)
        with used.lease() as blocking:
            pass
        tools.runtimes.patch(sys.argv[1])
        from tests.support import run_all, pause

        def work(_):
            with unused.lease(), used.lease() as client:
                pause(0.001)
                return client

        assert blocking not in run_all(5, work)
        """,
        runtime,
        runtime="threads",
    )


def test_unpatched_greenlets_are_told_the_cure_or_can_name_their_runtime():
    run_program(
        """
        import gevent, greenpool
        pool = greenpool.Pool(object, max_size=1)

        def work():
            try:
                with pool.lease():
                    gevent.sleep(0.001)
            except greenpool.PatchError as error:
                return str(error)

        def outcomes():
            return [each.get() for each in [gevent.spawn(work), gevent.spawn(work)]]

        assert "patch_all" in outcomes()[1]
        greenpool.configure(runtime="GEvent")
        assert outcomes() == [None, None]
        """,
        runtime="threads",
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [({"runtime": "trio"}, "trio"), ({"max_connections": 0}, "max_connections"), ({"max_keys": "x"}, "max_keys")],
)
def test_configure_names_a_bad_value(options, named):
    with pytest.raises(ValueError, match=named):
        greenpool.configure(**options)


def test_a_fork_while_the_pool_is_full_has_waiters_and_is_connecting():
    run_program(
        """
        import os, greenpool
        from tests.support import GREEN, Factory, Holding, eventually, lease_once, queue_up

        factory = Factory()
        pool = greenpool.get_pool(factory, max_size=2)
        holder = Holding(pool)
        factory.gate.clear()
        waiters = [queue_up(pool), queue_up(pool)]
        eventually(lambda: len(factory.live) == 2)
        child = os.fork()
        if not child:
            assert greenpool.get_pool(factory, max_size=2) is pool
            assert pool.stats() == greenpool.Stats(0, 0, 0, 0, 0, 0, 0, 0, 0)
            factory.gate = type(factory.gate)()
            factory.gate.set()
            assert lease_once(pool, timeout=5).number == 2
            if GREEN:
                assert all(isinstance(each.join().error, greenpool.PoolClosed) for each in waiters)
                holder.finish()
            greenpool.close_all()
            assert not holder.client.closed
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        factory.gate.set()
        assert all(each.result() for each in waiters)
        """
    )


@green
def test_a_forked_child_never_speaks_on_an_exclusive_clients_socket():
    run_program(
        """
        import os, socket, greenpool
        from tests.support import Task, eventually

        class Client:
            def __init__(self):
                self.socket, far_end = socket.socketpair()
                far_ends.append(far_end)

        def ask():
            with pool.lease() as client:
                client.socket.sendall(b"?")
                return client.socket.recv(1)

        far_ends, pool = [], greenpool.Pool(Client)
        asking = Task(ask)
        assert eventually(lambda: far_ends)[0].recv(1) == b"?"
        child = os.fork()
        if not child:
            far_ends[0].sendall(b"!")
            os._exit(0 if asking.join().value != b"!" else 1)
        # Blocks the whole parent, so that the child has every chance to eat the reply.
        assert greenpool.runtime.pristine("posix").waitpid(child, 0)[1] == 0
        assert asking.result() == b"!"
        """
    )


def in_native_thread(function):
    outcome = []
    native.thread.start_new_thread(lambda: outcome.append(function()), ())
    return eventually(lambda: outcome)[0]


@green
def test_each_hub_has_its_own_connections_and_a_dead_threads_are_closed():
    class Connection:
        closed = False

        def close(self):
            self.closed = True

    pool = get_pool(Connection, max_size=1)
    with pool.lease() as mine:
        theirs = in_native_thread(pool.current)
        assert theirs is not mine
        eventually(lambda: theirs.closed)
    until_stats(pool, open=1, idle=1)


def test_a_plug_in_that_breaks_its_interface_is_told_which_member():
    from zope.interface import implementer

    from greenpool.interfaces import IDriver

    @implementer(IDriver)
    class Forgetful:
        def __repr__(self):
            return "password=hunter2"

        def connect(self):
            return Factory()()

        def check(self, client):
            return True

    with pytest.raises(TypeError, match=r"Forgetful breaks IDriver.*reset.*close") as caught:
        Pool(Forgetful())
    assert "hunter2" not in str(caught.value)


def test_stats_covers_every_open_pool(factory):
    pools = [Pool(factory), get_pool(factory), get_pool(factory, persistent=False)]
    lease_once(pools[0])
    assert greenpool.stats() == {pool.key: pool.stats() for pool in pools}
    with pytest.raises(AttributeError):
        pools[0].stats().open = 5
