"""`pool.client` of an exclusive pool."""

from typing import Any, Protocol


class Lender(Protocol):
    name: str

    def current(self) -> object: ...


class Proxy:
    """Stands for the calling greenlet's `current()` client."""

    __slots__ = ("_greenpool_pool",)

    def __init__(self, pool: Lender) -> None:
        object.__setattr__(self, "_greenpool_pool", pool)

    def __getattr__(self, name: str) -> Any:
        # Test runners, debuggers and Celery's discovery ask every global for such names.
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return getattr(self._greenpool_pool.current(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._greenpool_pool.current(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._greenpool_pool.current(), name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<client of {self._greenpool_pool.name}>"


def _forward(name: str) -> None:
    def method(self: Proxy, *args: object, **kwargs: object) -> object:
        client = self._greenpool_pool.current()
        if not hasattr(type(client), name):
            raise TypeError(f"{type(client).__name__} has no {name}")
        return getattr(client, name)(*args, **kwargs)

    setattr(Proxy, name, method)


for _name in ("call", "contains", "delitem", "enter", "exit", "getitem", "iter", "len", "setitem"):
    _forward(f"__{_name}__")
