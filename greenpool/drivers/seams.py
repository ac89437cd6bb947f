"""Checks at import that a library has the private parts that greenpool uses, so that a change is never silent."""

import dis
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

_ENTRY = re.compile(r"([\w.]+)(?:\(([^)]*)\))?")


def require(library: str, version: str, oldest: str, newest: str, uses: Mapping[str, str]) -> None:
    """Raise `ImportError` unless `version` is in the range and the library has everything in `uses`.

    `newest` is inclusive: "4.20" admits 4.20.3, and "8" any 8.x. `uses` maps a module, or several
    joined by `|` of which any will do, to entries separated by white space:

    - `name` or `Class.name`: it exists. An attribute that the class sets on its instances counts.
    - `Class.method(a, b)`: its parameters, after `self`, have exactly these names. Use it for an override.
    - `Class.method(a, b, ...)`: they begin with these.
    """
    found, floor, ceiling = map(release, (version, oldest, newest))
    if found < floor or found[: len(ceiling)] > ceiling:
        fault = ""
    elif lacks := list(missing(uses)):
        fault = f", which lacks {', '.join(lacks)}"
    else:
        return
    raise ImportError(
        f"greenpool does not support {library} {version}{fault}. "
        f"Install a release of {library} from {oldest} to {newest}, or upgrade greenpool."
    )


def release(version: str) -> tuple[int, ...]:
    """The numbers at the start of a version: (5, 7, 0) for "5.7.0rc1"."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def missing(uses: Mapping[str, str]) -> Iterator[str]:
    """The entries of `uses` that the installed library does not match."""
    for names, entries in uses.items():
        modules = list(_importable(names.split("|")))
        if not modules:
            yield names
            continue
        for entry in _ENTRY.finditer(entries):
            if not any(_matches(module, entry[1], entry[2]) for module in modules):
                yield f"{modules[0].__name__}.{entry[0]}"


def _importable(names: list[str]) -> Iterator[ModuleType]:
    for name in names:
        try:
            yield importlib.import_module(name)
        except ImportError:
            continue


def _matches(module: ModuleType, path: str, parameters: str | None) -> bool:
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    if not hasattr(owner, name):
        return parameters is None and isinstance(owner, type) and any(_sets(base, name) for base in owner.__mro__)
    return parameters is None or _takes(getattr(owner, name), re.findall(r"\w+|\.\.\.", parameters))


def _takes(function: object, expected: list[str]) -> bool:
    if not callable(function):
        return False
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return True  # a tracer's wrapper or a mock, which hides the real signature
    names = [each.name for each in parameters]
    return names[: len(expected) - 1] == expected[:-1] if expected[-1:] == ["..."] else names == expected


def _sets(cls: type, name: str) -> bool:
    # A library may give its classes the name of a public module. Their methods keep the real one.
    modules = {cls.__module__, getattr(vars(cls).get("__init__"), "__module__", None) or cls.__module__}
    return any(
        name in method.co_names and name in _stores(method)
        for module in modules & sys.modules.keys()
        for body in _inner(_code_of(module))
        if body.co_name == cls.__name__
        for method in _inner(body)
    )


@functools.lru_cache(maxsize=4)
def _code_of(name: str) -> CodeType | None:
    """As it is on disk, for tracers replace the code of live methods."""
    module = sys.modules[name]
    get_code = getattr(module.__loader__, "get_code", None)  # an import hook's loader may have none
    return (get_code or SourceFileLoader(name, str(module.__file__)).get_code)(name)


def _inner(code: CodeType | None) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)] if code else []


@functools.lru_cache(maxsize=4)
def _stores(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
