"""Makes a lane's `Source` out of what users pass to `Pool`: a callable or an `IDriver`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenpool import plugins
from greenpool.interfaces import IDriver, ITransactional
from greenpool.slots import Source

Hook = Callable[[Any], object]
HOOKS = ("check", "reset", "close")


@dataclass(frozen=True, slots=True, kw_only=True)
class TransactionalSource(Source):
    driver: ITransactional


def source_of(factory: Any, check: Hook | None, reset: Hook | None, close: Hook | None) -> Source:
    hooks = {name: hook for name, hook in zip(HOOKS, (check, reset, close), strict=True) if hook is not None}
    if isinstance(factory, partial) and IDriver.providedBy(factory.func):
        factory = factory()
    if IDriver.providedBy(factory):
        if hooks:
            raise TypeError(f"{', '.join(hooks)} cannot be given with a driver, which has its own")
        return _source_of_driver(factory)
    for name, hook in {"factory": factory, **hooks}.items():
        if not callable(hook):
            raise TypeError(f"{name} must be callable, not {type(hook).__name__}")

    def reset_unless_interrupted(client: Any, interrupted: bool) -> bool:
        assert reset is not None
        if not interrupted:
            reset(client)
        return not interrupted

    closer = close or _close_itself
    return Source(factory, lambda client, _: closer(client), check, reset=reset and reset_unless_interrupted)


def _source_of_driver(driver: Any) -> Source:
    transactional = ITransactional.providedBy(driver)
    plugins.verified(ITransactional if transactional else IDriver, driver)
    make: Callable[..., Source] = partial(TransactionalSource, driver=driver) if transactional else Source
    return make(driver.connect, lambda client, _: driver.close(client), driver.check, reset=driver.reset)


def _close_itself(client: Any) -> None:
    if hasattr(client, "close"):
        client.close()


def label_of(factory: Any) -> str:
    """Its dotted name. Never its repr, which can show arguments and differs between processes."""
    factory = getattr(factory, "__wrapped__", factory)
    factory = getattr(factory, "func", factory)
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}.{named.__qualname__}"
