"""`get_pool`: equal options find the same pool."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar, cast, overload

from greenpool._api import factories
from greenpool._api.interfaces import IDriver, IScheme, Recipe
from greenpool._api.keys import SCALARS, Fingerprint, Suffix, snapshot
from greenpool._api.pool import Pool
from greenpool._api.registry import registry
from greenpool._api.shared import IMultiplexer, SharedCore, SharedPool
from greenpool._core.local import PoolCore
from greenpool._core.slots import ConnectionHooks
from greenpool._runtime import plugins
from greenpool._runtime.forks import check_fork
from greenpool._runtime.native import LOCK
from greenpool.settings import NAMES, Settings, suggest

T = TypeVar("T")
SuffixValue = str | int | float | Mapping[Any, object] | None
Options = dict[str, object]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.\-]*)://")
_CONNINFO = re.compile(r"\w+\s*=")  # libpq's `host=... dbname=...`


@overload
def get_pool(
    target: str | IDriver, *, suffix: SuffixValue = None, persistent: bool = True, **options: object
) -> Pool[Any]: ...
@overload
def get_pool(
    target: Callable[..., T], *, suffix: SuffixValue = None, persistent: bool = True, **options: object
) -> Pool[T]: ...
@overload
def get_pool(target: T) -> Pool[T]: ...
def get_pool(target: object, *, suffix: SuffixValue = None, persistent: bool = True, **options: object) -> Pool[Any]:
    """The pool for a URL or a callable. Equal arguments give the same pool, and another `suffix` a distinct one.

    Settings go to the pool, and other options to the driver or callable. `persistent=False` gives a new
    pool each time. Given one of greenpool's clients, this returns the pool behind it.
    """
    if isinstance(target, str):
        return find_pool(_read_url, (target,), suffix, persistent, options)
    attribute = "_greenpool_pool"
    # Not a bare getattr: a client's `__getattr__` may answer to any name.
    is_declared = hasattr(type(target), attribute) or attribute in getattr(target, "__dict__", ())
    behind = getattr(target, attribute, None) if is_declared else None
    if isinstance(behind, Pool):
        if options or suffix is not None or not persistent:
            raise TypeError("get_pool(client) takes no options: the client's pool has its own already")
        return behind
    if not callable(target):
        raise TypeError(f"target must be a URL, a callable or a greenpool client, not {type(target).__name__}")
    return find_pool(_read_callable, (target,), suffix, persistent, options)


def find_pool(
    read: Callable[..., Recipe], target: tuple[object, ...], suffix: object, persistent: bool, options: Options
) -> Pool[Any]:
    """Look up or make the pool whose recipe is `read(*target, options, settings)`."""
    spelling = None
    if persistent is True:
        values = (suffix, *target, *options.values())
        kinds = (*map(type, values),)
        if SCALARS.issuperset(kinds):
            spelling = (read, values, kinds, *options)
            known = registry.by_spelling.get(spelling)
            if known is not None and isinstance(pool := known.recall(), Pool):
                return pool
    elif persistent is not False:
        raise TypeError(f"persistent must be True or False, not {type(persistent).__name__}")
    check_fork()
    tail = Suffix(suffix, registry.tokens)
    settings = {name: value for name, value in options.items() if name in NAMES}
    recipe = read(*target, {name: value for name, value in options.items() if name not in settings}, settings)
    if not persistent:
        return _wrap(_make_core(recipe, tail, os.urandom(16).hex() + tail.in_key, None))
    core, pool = _find_persistent(recipe, tail)
    if spelling is not None:
        registry.remember(spelling, core, recipe.surroundings)
    return pool


def fingerprint(value: object) -> Fingerprint:
    """A digest that is equal for equal values while the fingerprint lives, and from which no secret can be read."""
    return Fingerprint(value, registry.tokens)


def _look_up(key: str) -> tuple[PoolCore, Pool[object]] | None:
    core = registry.by_key.get(key)
    return (core, pool) if core is not None and isinstance(pool := core.handle(), Pool) else None


def _find_persistent(recipe: Recipe, suffix: Suffix) -> tuple[PoolCore, Pool[object]]:
    settings = [getattr(recipe.settings, each.name) for each in dataclasses.fields(Settings)]
    options = fingerprint((recipe.identity, settings))
    prints = [options, suffix.fingerprint or options]
    key = options.digest + suffix.in_key
    found = _look_up(key)
    if found is None:
        core = _make_core(recipe, suffix, key, options.digest)
        core.persistent, core.tokens = True, [token for each in prints for token in each.tokens]
        made = _wrap(core)
        with LOCK:
            registry.commons.awake.make_room()
            found = _look_up(key) or (core, made)
            registry.by_key[key] = found[0]
    core, pool = found
    if not all(each.repeatable for each in prints):
        registry.on_trial.append(pool)
    elif not core.pinned:
        with LOCK:
            core.pin()
    return found


def _make_core(recipe: Recipe, suffix: Suffix, key: str, digest: str | None) -> PoolCore:
    driver, name = recipe.make_driver(digest), recipe.label + suffix.in_name
    if IMultiplexer.providedBy(driver):
        return SharedCore(plugins.verified(IMultiplexer, driver), recipe.settings, name, key)
    hooks = driver() if isinstance(driver, _Call) else factories.hooks_of(plugins.verified(IDriver, driver))
    return PoolCore(registry.commons, hooks, recipe.settings, name, key)


def _wrap(core: PoolCore) -> Pool[object]:
    return SharedPool(core) if isinstance(core, SharedCore) else Pool(core)


@cache
def _scheme(name: str) -> IScheme:
    return cast(IScheme, plugins.verified(IScheme, plugins.scheme_class(name)()))


def _read_url(url: str, options: Options, settings: Options) -> Recipe:
    url = url.strip()
    if scheme := _SCHEME.match(url):
        name = scheme[1].lower()
        return _scheme(name).parse(name + url[len(name) :], options, settings)
    if _CONNINFO.match(url):
        return _scheme("postgresql").parse(url, options, settings)
    raise ValueError("the URL must start with a scheme, such as mongodb://")


class _Call(partial[ConnectionHooks]):
    """Stands in a recipe for a plain callable's driver, and makes its hooks."""


def _read_callable(factory: Callable[..., object], options: Options, settings: Options) -> Recipe:
    label = factories.label_of(factory)
    arguments = {name: snapshot(value) for name, value in options.items() if name not in factories.HOOKS}
    hooks = [options.get(name) for name in factories.HOOKS]
    _check_arguments(factory, label, arguments)
    call = _Call(factories.hooks_of, partial(factory, **arguments), *hooks)
    return Recipe(label, (factory, arguments, hooks), Settings().updated(settings), lambda _: call)


def _check_arguments(factory: Callable[..., object], label: str, arguments: Options) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return  # many C functions have none, and then the first connect reports it
    try:
        signature.bind(**arguments)
    except TypeError as fault:
        unknown = next((name for name in arguments if name not in signature.parameters), "")
        raise TypeError(f"{label}: {fault}{suggest(unknown, NAMES | set(signature.parameters))}") from None
