"""Tells whether the running code is inside a `with` block, or that block is merely suspended."""

import contextlib
import inspect
import sys
from dis import opmap
from types import FrameType

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTER_CONTEXT = contextlib.ExitStack.enter_context.__code__
_ENTER_GENERATOR = contextlib._GeneratorContextManager.__enter__.__code__  # noqa: SLF001
# A `with` statement enters in one instruction, or from Python 3.14 on, in the call that follows one.
_WITH, _BEFORE = (opmap["BEFORE_WITH"], 0) if "BEFORE_WITH" in opmap else (opmap["LOAD_SPECIAL"], 2)


class Indirect:
    """The site of a block that is in a generator, or that `@contextmanager`, `ExitStack` or a class has entered."""

    __slots__ = ("can_suspend", "frames")

    def __init__(self, frame: FrameType | None) -> None:
        # The frames that run its body, each with the line on which it does not: a worker's loop stays on the stack
        # from one job to the next, but calls them all from one line.
        self.frames: dict[FrameType, int | None] = {}
        self.can_suspend = True
        stack = None
        while frame is not None:
            code, caller = frame.f_code, frame.f_back
            if code.co_code[frame.f_lasti - _BEFORE] == _WITH:
                self.frames[frame] = None
            elif stack is not None:
                self.frames[frame] = frame.f_lineno
            self.can_suspend = frame not in self.frames or bool(code.co_flags & _SUSPENDS)
            if code is _ENTER_CONTEXT:
                stack = frame.f_locals["self"]
            elif caller is None:
                break
            elif code.co_name == "__enter__" or caller.f_code is _ENTER_GENERATOR:
                stack = None
            elif stack is None or code.co_flags & _SUSPENDS or not any(v is stack for v in caller.f_locals.values()):
                break
            frame = caller


Site = FrameType | Indirect
"""Where a block was entered. A frame is that of a plain `with` statement in a plain function."""


def locate(frame: FrameType) -> Site:
    """The site of the block that `frame` is entering now."""
    code = frame.f_code
    if code.co_flags & _SUSPENDS or code.co_code[frame.f_lasti - _BEFORE] != _WITH:
        return Indirect(frame)
    return frame


def can_suspend(site: Site | None) -> bool:
    """Whether other work may run in this greenlet while the block is open."""
    return isinstance(site, Indirect) and site.can_suspend


def depth(site: Site | None) -> int | None:
    """How many frames lie between the caller and the block that it runs inside, or None if it does not."""
    frame: FrameType | None = sys._getframe(1)
    count = 0
    if isinstance(site, Indirect):
        frames = site.frames
        while frame is not None and (frame not in frames or frames[frame] == (frame.f_lineno or 0)):
            frame, count = frame.f_back, count + 1
    else:
        while frame is not None and frame is not site:
            frame, count = frame.f_back, count + 1
    return None if frame is None else count
