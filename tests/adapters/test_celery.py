"""Tasks that run in this process. tests/programs has the real workers."""

import pytest
from celery import Celery, Task, shared_task, signals

import greenpool
from greenpool import Pool
from greenpool.adapters.celery import install
from greenpool.runtime import current_state
from tests.support import Interruption, until_stats


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        install(app)
        yield app
    assert len(current_state().scopes) == 0


@pytest.fixture
def pool(factory):
    return Pool(factory, max_size=2)


@pytest.fixture
def take(pool):
    def take(task=None):
        return pool.current()

    return take


class CallsSuper(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class CallsRun(Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


@pytest.mark.parametrize("base", [Task, CallsSuper, CallsRun])
def test_one_scope_covers_a_task_with_its_handlers_and_signals(app, pool, take, base):
    seen = []

    def note(*args, **kwargs):
        seen.append((pool.stats().in_use, pool.current()))

    task = app.task(name="task", base=base, shared=False, on_success=note, after_return=note)(take)
    signals.task_postrun.connect(note)
    try:
        mine = task.apply().get()
    finally:
        signals.task_postrun.disconnect(note)
    assert seen == [(1, mine)] * 3
    until_stats(pool, in_use=0, idle=1)


def test_shared_and_class_based_tasks_have_scopes(app, pool, take, name):
    class ByClass(Task):
        def run(self):
            return pool.current()

    shared_task(name=name)(take)
    assert app.tasks[name].apply().get() is app.register_task(ByClass()).apply().get()
    until_stats(pool, in_use=0, idle=1)


def test_on_failure_never_gets_the_connection_that_failed(app, pool):
    used = []

    @app.task(shared=False, on_failure=lambda *args: used.append(pool.current()))
    def fail():
        used.append(pool.current())
        raise KeyError

    assert fail.apply().failed()
    assert used[0] is not used[1]
    until_stats(pool, in_use=0, open=0)


def test_on_failure_gets_a_new_connection_though_a_generator_has_left_a_scope_open(app, pool):
    used, suspended = [], greenpool.scope(lambda: (yield))()

    @app.task(shared=False, on_failure=lambda *args: used.append(pool.current()))
    def fail():
        used.append(pool.current())
        next(suspended)
        raise KeyError

    assert fail.apply().failed()
    suspended.close()
    assert used[0] is not used[1]


@pytest.mark.parametrize("error", [KeyError(), Interruption()], ids=repr)
def test_an_exception_that_leaves_the_tracer_ends_the_scope(app, pool, error):
    @app.task(shared=False)
    def fail():
        pool.current()
        raise error

    with pytest.raises(type(error)) as raised:
        fail.apply(throw=True)
    assert raised.value is error
    until_stats(pool, in_use=0, closed=1)


def test_an_interrupted_postrun_receiver_strands_nothing(app, pool, take):
    def interrupt(**_):
        raise Interruption

    signals.task_postrun.connect(interrupt)
    try:
        with pytest.raises(Interruption):
            app.task(name="task", shared=False)(take).apply()
    finally:
        signals.task_postrun.disconnect(interrupt)
    until_stats(pool, in_use=0, closed=1)


@pytest.mark.parametrize("fails", [False, True])
def test_apply_leaves_the_callers_lease_alone(app, pool, factory, fails):
    other = Pool(factory)

    @app.task(shared=False)
    def inner():
        assert pool.current() and other.current()
        if fails:
            raise KeyError

    @app.task(shared=False)
    def outer():
        mine = pool.current()
        assert inner.apply().failed() is fails
        assert (pool.stats().in_use, other.stats().in_use) == (1, 0)
        assert pool.current() is mine

    outer.apply(throw=True)
    until_stats(pool, in_use=0, idle=1)


def test_a_direct_call_has_a_scope(app, pool, take):
    task = app.task(name="task", shared=False)(take)
    assert task(task="an argument of this name is the task's own")
    assert pool.stats().in_use == 0
    with greenpool.scope():
        assert pool.current() is task()
        assert pool.stats().in_use == 1


def test_installing_twice_gives_one_scope(app):
    install(app)

    @app.task(shared=False)
    def depth():
        return len(current_state().scopes)

    assert depth.apply().get() == depth() == 1


def test_install_wants_an_app():
    with pytest.raises(TypeError, match="Celery application, not str"):
        install("tasks")
