"""Tells whether the running code is inside a `with` block, or that block is merely suspended."""

import _signal  # type: ignore[import-not-found]
import contextlib
import dis
import inspect
import itertools
import math
import signal
import sys
from collections.abc import Callable
from types import CodeType, FrameType

_OP = dis.opmap
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENTER_CONTEXT = contextlib.ExitStack.enter_context.__code__
_ENTER_GENERATOR = contextlib._GeneratorContextManager.__enter__.__code__  # noqa: SLF001
# A `with` statement enters in one instruction, or from Python 3.14 on, in the call that follows one.
_WITH, _BEFORE = (_OP["BEFORE_WITH"], 0) if "BEFORE_WITH" in _OP else (_OP["LOAD_SPECIAL"], 2)
_SIGNALS = [int(number) for number in signal.valid_signals()]


def _cached(ask: Callable[[CodeType, int, int], bool]) -> Callable[[CodeType, int, int], bool]:
    """`lru_cache` would hash the whole code object at each call, with every function that is defined in it."""
    answers: dict[tuple[int, int, int], tuple[bool, CodeType]] = {}  # each keeps its code, and so the id

    def recall(code: CodeType, first: int, second: int) -> bool:
        known = answers.get(key := (id(code), first, second))
        if known is None:
            if len(answers) >= 4096:
                answers.clear()
            known = answers[key] = ask(code, first, second), code
        return known[0]

    return recall


def _withs_around(code: CodeType, offset: int) -> frozenset[int]:
    """The `with` statements whose bodies hold this instruction, each as the offset of its exception handler."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler = next((each.target for each in entries if each.start <= offset < each.end), None)
    if handler is None:
        return frozenset()
    is_with = code.co_code[handler + 2] == _OP["WITH_EXCEPT_START"]
    return _withs_around(code, handler) | ({handler} if is_with else set())


_is_in_any_body = _cached(lambda code, offset, _: bool(_withs_around(code, offset)))


@_cached
def _is_in_body(code: CodeType, entered_at: int, offset: int) -> bool:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return next(each.target for each in entries if each.start > entered_at) in _withs_around(code, offset)


@_cached
def _is_other_call(code: CodeType, first: int, second: int) -> bool:
    """By the place in the source, since one call can show as several instructions."""
    places = [next(itertools.islice(code.co_positions(), offset // 2, None)) for offset in (first, second)]
    return places[0] != places[1]


def _is_part_of_its_caller(frame: FrameType) -> bool:
    """Whether a generator stands for `@contextmanager`'s block, or runs as a piece of its caller."""
    caller = frame.f_back
    if caller is None:
        return False
    code = caller.f_code
    is_delegated = _OP["SEND"] in (code.co_code[caller.f_lasti], code.co_code[caller.f_lasti - 2])
    return code is _ENTER_GENERATOR or is_delegated or frame.f_code.co_name == "<genexpr>"


class Indirect:
    """The site of a block that is in a generator, or that `@contextmanager`, `ExitStack` or a class has entered."""

    __slots__ = ("_callbacks", "_callers", "_stack", "_stack_users", "_withs", "can_suspend")

    def __init__(self, frame: FrameType | None) -> None:
        # Each holds frames with the instruction that they were at.
        self._withs: dict[FrameType, int] = {}  # the `with` statements that were being entered
        self._callers: dict[FrameType, int] = {}  # what they had called on the way here
        self._stack_users: dict[FrameType, int] = {}  # from an ExitStack's caller up to a `with` that may close it
        self._stack: contextlib.ExitStack | None = None
        self.can_suspend = True
        passed: dict[FrameType, int] = {}
        seeks_with = False
        while frame is not None:
            code, offset = frame.f_code, frame.f_lasti
            suspends = bool(code.co_flags & _SUSPENDS)
            goes_on = not suspends or _is_part_of_its_caller(frame)
            if code.co_code[offset - _BEFORE] == _WITH:
                self._withs[frame], self.can_suspend = offset, suspends
                self._callers |= passed
                goes_on = goes_on and suspends
            elif code is _ENTER_CONTEXT and self._stack is None:
                self._stack, seeks_with, passed = frame.f_locals["self"], True, {}
                self._callbacks = vars(self._stack)["_exit_callbacks"]
            elif code is not _ENTER_GENERATOR:
                passed[frame] = offset
                if seeks_with and (_is_in_any_body(code, offset, 0) or not self._stack_users):
                    self._stack_users, self.can_suspend = dict(passed), suspends
                    seeks_with = not _is_in_any_body(code, offset, 0)
            frame = frame.f_back if goes_on else None

    def is_run_by(self, frame: FrameType) -> bool:
        if frame in self._withs:
            return _is_in_body(frame.f_code, self._withs[frame], frame.f_lasti)
        offset = self._callers.get(frame)
        # `pop_all` moves the block to another stack, which may be closed anywhere.
        if offset is None and frame in self._stack_users and vars(self._stack)["_exit_callbacks"] is self._callbacks:
            offset = self._stack_users[frame]
        # A worker's loop stays on the stack from one job to the next, but runs them all in one call.
        return offset is not None and _is_other_call(frame.f_code, offset, frame.f_lasti)


Site = tuple[FrameType, int] | Indirect
"""Where a block was entered. A pair is the frame and instruction of a plain `with` statement in a plain function."""


def plain_site(frame: FrameType) -> Site | None:
    """The site of the block that `frame` is entering now, unless it is `Indirect`."""
    code, offset = frame.f_code, frame.f_lasti
    if code.co_flags & _SUSPENDS or code.co_code[offset - _BEFORE] != _WITH:
        return None
    return frame, offset


def can_suspend(site: Site | None) -> bool:
    """Whether other work may run in this greenlet while the block is open."""
    return isinstance(site, Indirect) and site.can_suspend


def depth(site: Site | None, caller: FrameType | None = None) -> int | None:
    """How many frames lie between the caller and the block that it runs inside, or None if it does not."""
    frame: FrameType | None = caller or sys._getframe(1)
    count = 0
    if isinstance(site, tuple):
        own, entered_at = site
        while frame is not None and frame is not own:
            frame, count = frame.f_back, count + 1
        return count if frame is not None and _is_in_body(own.f_code, entered_at, own.f_lasti) else None
    while site is not None and frame is not None:
        if site.is_run_by(frame):
            return count
        frame, count = frame.f_back, count + 1
    return None


def signal_handlers() -> set[object]:
    """Their code objects."""
    # signal.getsignal would make an enum of each answer, which takes fifty times as long.
    return {getattr(handler, "__code__", None) for handler in filter(callable, map(_signal.getsignal, _SIGNALS))}


def is_intruding(caller: FrameType | None = None, within: float = math.inf) -> bool:
    """Whether a signal handler or finalizer is among the caller's `within` innermost frames."""
    frame: FrameType | None = caller or sys._getframe(1)
    candidates = []
    while frame is not None and within:
        code = frame.f_code
        if code.co_name == "__del__":
            return True
        if code.co_argcount >= 2 or code.co_flags & inspect.CO_VARARGS:  # a handler is given two arguments
            candidates.append(id(code))
        frame, within = frame.f_back, within - 1
    return bool(candidates) and not {*map(id, signal_handlers())}.isdisjoint(candidates)


def is_cut_short(site: Site | None) -> bool:
    """Whether a plain `with` statement of the calling greenlet is over, although its block was never told.

    A signal handler can raise before the first instruction of `__exit__`.
    """
    return isinstance(site, tuple) and depth(site) is None and not is_intruding()
