"""Runtimes, and the hooks that give each task or request a scope."""

from functools import partial

from greenpool.runtime import import_submodule

__getattr__ = partial(import_submodule, __name__)
