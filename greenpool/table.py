"""The process-wide table, in which equal options find the same pool."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, overload

from greenpool import factories, plugins
from greenpool import settings as known_settings
from greenpool.branch import awake
from greenpool.interfaces import IDriver, IMultiplexer, Recipe
from greenpool.keys import SCALARS, Fingerprint, Suffix, snapshot
from greenpool.lease import Proxy
from greenpool.multiplex import SharedPool
from greenpool.native import LOCK
from greenpool.pool import Pool, pools
from greenpool.settings import Settings

T = TypeVar("T")
SuffixValue = str | int | float | Mapping[Any, Any] | None

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.\-]*)://")

# Calls as they were written, so that a repeated one skips parsing and hashing.
_spellings: weakref.WeakValueDictionary[object, Pool[Any]] = weakref.WeakValueDictionary()

# A key with a listener or callable never seen before may never be asked for again. Only the latest few
# are kept for their connections' sake; the rest end with their last reference.
_on_trial: deque[Pool[Any]] = deque(maxlen=8)


@overload
def get_pool(
    target: Callable[..., T], *, suffix: SuffixValue = None, persistent: bool = True, **options: Any
) -> Pool[T]: ...
@overload
def get_pool(target: object, *, suffix: SuffixValue = None, persistent: bool = True, **options: Any) -> Pool[Any]: ...
def get_pool(target: Any, *, suffix: SuffixValue = None, persistent: bool = True, **options: Any) -> Pool[Any]:
    """The pool for a URL or a callable. Equal arguments give the same pool, and another `suffix` a distinct one.

    Settings go to the pool, and other options to the driver or callable. `persistent=False` gives a new
    pool each time. Given one of greenpool's clients, this returns the pool behind it.
    """
    if isinstance(target, str):
        return find(_read_url, (target,), suffix, persistent, options)
    if isinstance(target, Proxy) or "_greenpool_pool" in getattr(target, "__dict__", ()):
        if options or suffix is not None or not persistent:
            raise TypeError("get_pool(client) takes no options: the client's pool has its own already")
        behind: Pool[Any] = target._greenpool_pool
        return behind
    if not callable(target):
        raise TypeError(f"target must be a URL, a callable or a greenpool client, not {type(target).__name__}")
    return find(_read_callable, (target,), suffix, persistent, options)


def find(
    read: Callable[..., Recipe], target: tuple[Any, ...], suffix: object, persistent: bool, options: dict[str, Any]
) -> Pool[Any]:
    """Look up or make the pool whose recipe is `read(*target, options, settings)`."""
    spelling = None
    if persistent is True:
        values = (suffix, *target, *options.values())
        kinds = (*map(type, values),)
        if SCALARS.issuperset(kinds):
            spelling = (read, values, kinds, *options)
            pool = _spellings.get(spelling)
            if pool is not None and not pool._closed:
                return pool
    elif persistent is not False:
        raise TypeError(f"persistent must be True or False, not {type(persistent).__name__}")
    tail = Suffix(suffix)
    settings = {name: value for name, value in options.items() if name in known_settings.NAMES}
    recipe = read(*target, {name: value for name, value in options.items() if name not in settings}, settings)
    if not persistent:
        pool = _make(recipe, tail, os.urandom(16).hex() + tail.in_key, None)
        pools[pool.key] = pool
        return pool
    pool = _find_persistent(recipe, tail)
    if spelling is not None:
        _spellings[spelling] = pool
    return pool


def _find_persistent(recipe: Recipe, suffix: Suffix) -> Pool[Any]:
    options = Fingerprint((recipe.identity, [getattr(recipe.settings, f.name) for f in dataclasses.fields(Settings)]))
    prints = [options, suffix.fingerprint or options]
    key = options.digest + suffix.in_key
    pool = pools.get(key)
    if pool is None:
        made = _make(recipe, suffix, key, options.digest)
        made._persistent = True
        made._tokens = [token for each in prints for token in each.tokens]
        with LOCK:
            awake.make_room()
            pool = pools.setdefault(key, made)
    if not all(each.repeatable for each in prints):
        _on_trial.append(pool)
    elif not pool._pinned:
        with LOCK:
            pool._pin()
    return pool


def _make(recipe: Recipe, suffix: Suffix, key: str, digest: str | None) -> Pool[Any]:
    driver, name = recipe.make_driver(digest), recipe.label + suffix.in_name
    if IMultiplexer.providedBy(driver):
        return SharedPool(driver, recipe.settings, name, key)
    pool: Pool[Any] = Pool.__new__(Pool)
    if isinstance(driver, _Call):
        pool._source = factories.source_of(*driver)
    else:
        pool._source = factories.source_of(plugins.verified(IDriver, driver), None, None, None)
    pool._begin(recipe.settings, name, key)
    return pool


def forget_trials() -> None:
    _on_trial.clear()


def _read_url(url: str, options: dict[str, Any], settings: dict[str, Any]) -> Recipe:
    url = url.strip()
    scheme = _SCHEME.match(url)
    if scheme is None:
        raise ValueError("the URL must start with a scheme, such as mongodb://")
    name = scheme[1].lower()
    return plugins.scheme(name).parse(name + url[len(name) :], options, settings)


class _Call(tuple[Any, ...]):
    """A factory and its hooks."""


def _read_callable(factory: Callable[..., Any], options: dict[str, Any], settings: dict[str, Any]) -> Recipe:
    label = factories.label_of(factory)
    arguments = {name: snapshot(value) for name, value in options.items() if name not in factories.HOOKS}
    hooks = [options.get(name) for name in factories.HOOKS]
    _check_arguments(factory, label, arguments)
    call = _Call((partial(factory, **arguments), *hooks))
    return Recipe(label, (factory, arguments, hooks), Settings().updated(settings), lambda _: call)


def _check_arguments(factory: Callable[..., Any], label: str, arguments: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return  # many C functions have none, and then the first connect reports it
    try:
        signature.bind(**arguments)
    except TypeError as fault:
        unknown = next((name for name in arguments if name not in signature.parameters), "")
        hint = known_settings.suggest(unknown, known_settings.NAMES | set(signature.parameters))
        raise TypeError(f"{label}: {fault}{hint}") from None
