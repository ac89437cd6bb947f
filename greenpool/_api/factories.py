"""Makes a queue's `ConnectionHooks` out of what users pass to `Pool`: a callable or an `IDriver`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenpool._api.interfaces import IDriver, ITransactional
from greenpool._core.slots import ConnectionHooks
from greenpool._runtime import plugins

Hook = Callable[[Any], object]
HOOKS = ("check", "reset", "close")


@dataclass(frozen=True, slots=True, kw_only=True)
class TransactionalHooks(ConnectionHooks):
    driver: ITransactional


def hooks_of(
    factory: Any, check: Hook | None = None, reset: Hook | None = None, close: Hook | None = None
) -> ConnectionHooks:
    hooks = {name: hook for name, hook in zip(HOOKS, (check, reset, close), strict=True) if hook is not None}
    if isinstance(factory, partial) and IDriver.providedBy(factory.func):
        factory = factory()
    if IDriver.providedBy(factory):
        if hooks:
            raise TypeError(f"{', '.join(hooks)} cannot be given with a driver, which has its own")
        return _hooks_of_driver(factory)
    for name, hook in {"factory": factory, **hooks}.items():
        if not callable(hook):
            raise TypeError(f"{name} must be callable, not {type(hook).__name__}")

    def reset_unless_interrupted(client: object, interrupted: bool) -> bool:
        assert reset is not None
        if not interrupted:
            reset(client)
        return not interrupted

    closer, own_reset = close or _close_itself, reset and reset_unless_interrupted
    return ConnectionHooks(factory, lambda client, _: closer(client), check, reset=own_reset, exclusive=True)


def _hooks_of_driver(driver: Any) -> ConnectionHooks:
    transactional = ITransactional.providedBy(driver)
    plugins.verified(ITransactional if transactional else IDriver, driver)
    make: Callable[..., ConnectionHooks] = ConnectionHooks
    if transactional:
        make = partial(TransactionalHooks, driver=driver)
    probe = getattr(driver, "probe", None)
    return make(
        driver.connect, lambda client, _: driver.close(client), driver.check, probe, driver.reset, exclusive=True
    )


def _close_itself(client: object) -> None:
    if hasattr(client, "close"):
        client.close()


def label_of(factory: Any) -> str:
    """Its dotted name. Never its repr, which can show arguments and differs between processes."""
    factory = getattr(factory, "__wrapped__", factory)
    factory = getattr(factory, "func", factory)
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}.{named.__qualname__}"
