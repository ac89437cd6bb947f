"""Drivers: one for each kind of server."""

from functools import partial

from greenpool.runtime import import_submodule

__getattr__ = partial(import_submodule, __name__)
