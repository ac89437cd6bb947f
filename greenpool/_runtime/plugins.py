"""Finds runtimes and URL schemes through entry points, and checks them against their interfaces."""

import functools
import importlib.util
import sys
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from zope.interface import Invalid
from zope.interface.verify import verifyObject

from greenpool.errors import PatchError

RUNTIMES = "greenpool.runtimes"
DRIVERS = "greenpool.drivers"


@functools.cache
def _installed(group: str) -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group=group)}


@functools.cache
def _load(group: str, name: str, what: str) -> Any:
    installed = _installed(group)
    if name not in installed:
        raise ValueError(f"unknown {what} {name!r}; installed: {', '.join(sorted(installed))}")
    return installed[name].load()


def verified(interface: Any, candidate: Any) -> Any:
    """Return `candidate`, or raise a `TypeError` that names the members it lacks."""
    try:
        verifyObject(interface, candidate)
    except Invalid as fault:
        # Its own text starts with the candidate's repr, which may show a password.
        faults = getattr(fault, "exceptions", [fault])
        details = "; ".join(str(each).rpartition(f"{interface.__name__}: ")[2].rstrip(".") for each in faults)
    else:
        return candidate
    raise TypeError(f"{type(candidate).__qualname__} breaks {interface.__name__}: {details}")


def scheme_class(name: str) -> Any:
    return _load(DRIVERS, name, "URL scheme")


def runtime_class(name: str) -> Any:
    return _load(RUNTIMES, name, "runtime")


def patched_runtime() -> str:
    """The name of the runtime that has patched this process, or "threads"."""
    names = [name for name in _installed(RUNTIMES) if name in sys.modules and runtime_class(name).is_patched()]
    if len(names) > 1:
        raise PatchError(f"both {' and '.join(names)} have patched this process; patch with only one of them")
    return names[0] if names else "threads"


def import_submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`, so that `import greenpool` is enough to name `greenpool.adapters.wsgi`."""
    if name.startswith("_") or importlib.util.find_spec(f"{package}.{name}") is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
