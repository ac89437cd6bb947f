"""Counts what this process has: greenlets, sockets and memory."""

import ctypes
import gc
import sys
from pathlib import Path

import greenlet
import psutil


def greenlets() -> int:
    """Those that are alive, and native threads beside the first."""
    greenlet.getcurrent()  # the main one is made on demand
    alive = sum(issubclass(type(each), greenlet.greenlet) and bool(each) for each in gc.get_objects())
    return alive + len(sys._current_frames()) - 1


def sockets() -> int:
    return sum(path.is_socket() for path in Path("/dev/fd").iterdir())


def blocks() -> int:
    """Python's live allocations, which unlike resident memory do not depend on the allocator's history."""
    gc.collect()
    return sys.getallocatedblocks()


def resident_bytes() -> int:
    gc.collect()
    return int(psutil.Process().memory_info().rss)


def return_free_memory() -> None:
    """glibc keeps what a burst has freed, and that would pass for a leak."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
