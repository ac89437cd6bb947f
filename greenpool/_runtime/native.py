"""Primitives that no monkey-patching reaches, whether it came before or after this import."""

import importlib.util
import sys
from collections.abc import Callable
from threading import RLock
from types import ModuleType
from typing import cast


def pristine(name: str) -> ModuleType:
    """Load a second copy of a C module. Patching only ever changes the copy in `sys.modules`."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


thread = pristine("_thread")
thread_id: Callable[[], int] = thread.get_ident
monotonic: Callable[[], float] = pristine("time").monotonic  # a test's frozen clock must not stop deadlines

_lock = thread.RLock()


class _Lock:
    """The lock's methods, bound once: `with` would bind them each time, which adds half to its cost."""

    __slots__ = ()
    acquire, release, __exit__ = _lock.acquire, _lock.release, _lock.__exit__

    if sys.version_info < (3, 14):
        __enter__ = _lock.acquire
    else:

        def __enter__(self) -> None:
            """Python 3.14 runs signal handlers after a built-in `__enter__`, before `with` has taken charge."""
            held = _lock._recursion_count()
            try:
                _lock.acquire()
            except BaseException:
                if _lock._recursion_count() > held:
                    _lock.release()
                raise


# Guards all accounting in the process, so that the cap can move a place from any pool to any other.
# Nothing yields or blocks while holding it. Re-entrant, because a finalizer can run at any allocation.
LOCK = cast("RLock", _Lock())
# True for a caller from outside only if it is a finalizer or a signal handler that has cut into the accounting.
is_locked: Callable[[], bool] = _lock._is_owned
reset_lock: Callable[[], None] = _lock._at_fork_reinit
