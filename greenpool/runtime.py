"""What drivers and adapters may use of the hub that they run in, whichever runtime that is."""

from greenpool._api.factories import label_of
from greenpool._api.registry import registry
from greenpool._runtime.forks import (
    INHERITED,
    after_fork,
    check_fork,
    find_sockets,
    process_id,
    sever,
    sever_worker,
    shut_down,
)
from greenpool._runtime.hub import TICK, HubContext, current_hub, hubs, log
from greenpool._runtime.native import monotonic, pristine, thread
from greenpool._runtime.plugins import import_submodule, patched_runtime
from greenpool._runtime.state import GreenletState, current_state
from greenpool._runtime.waiting import BackgroundCall, ChangeNotifier, copy_exception, poll

__all__ = [
    "INHERITED",
    "TICK",
    "BackgroundCall",
    "ChangeNotifier",
    "GreenletState",
    "HubContext",
    "after_fork",
    "all_hubs",
    "check_fork",
    "copy_exception",
    "current_hub",
    "current_state",
    "find_sockets",
    "import_submodule",
    "label_of",
    "log",
    "monotonic",
    "patched_runtime",
    "poll",
    "pristine",
    "process_id",
    "records",
    "sever",
    "sever_worker",
    "shut_down",
    "thread",
]

records = registry.records


def all_hubs() -> list[HubContext]:
    """Every context of this process: one for each native thread that has a hub, or one for all threads."""
    return list(hubs.every)
