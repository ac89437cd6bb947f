"""Says who a holder is and where it is now, by names and line numbers alone: values may be secret."""

import sys
import sysconfig
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from greenlet import getcurrent

from greenpool._runtime.state import GreenletState

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parents[1]}/", "<frozen")


def _frames(state: GreenletState) -> list[FrameType]:
    """Innermost first."""
    owner = state.greenlet()
    if owner is None or owner.dead:
        return []
    # A greenlet that is running, here or in another thread, has no frame of its own.
    frame = sys._getframe() if owner is getcurrent() else owner.gr_frame or sys._current_frames().get(state.thread)
    return [each for each, _ in walk_stack(frame)] if frame else []


def describe(state: GreenletState) -> str:
    frames = [each for each in _frames(state) if not each.f_globals.get("__name__", "").startswith("greenpool.")]
    if not frames:
        return "a greenlet that has ended"
    own = [frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)] or frames
    kind = "thread" if state.hub is not None and state.hub.thread is None else "greenlet"
    entry = next((frame for frame in reversed(own) if frame.f_code.co_name != "<module>"), own[-1]).f_code
    who = f"this {kind}" if state.greenlet() is getcurrent() else f"the {kind} that runs {entry.co_qualname}"
    return f"{who}, now at {own[0].f_code.co_filename}:{own[0].f_lineno} in {own[0].f_code.co_name}"
