"""Primitives that no monkey-patching reaches, whether it came before or after this import."""

import importlib.util
from collections.abc import Callable
from threading import RLock
from typing import Any


def pristine(name: str) -> Any:
    """Load a second copy of a C module. Patching only ever changes the copy in `sys.modules`."""
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


thread = pristine("_thread")
thread_id: Callable[[], int] = thread.get_ident

# Guards all accounting in the process, so that the budget can move a place from any pool to any other.
# Nothing yields or blocks while holding it. Re-entrant, because a finalizer can run at any allocation.
LOCK: "RLock" = thread.RLock()
