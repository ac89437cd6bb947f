"""The contracts that runtimes and drivers keep. Ours and other people's come in by the same door."""

from greenpool._api.interfaces import IDriver, IScheme, ITransactional, Recipe
from greenpool._api.shared import IMultiplexer
from greenpool._runtime.interfaces import IDescriptorWaits, IExpiringWaits, IRuntime

__all__ = [
    "IDescriptorWaits",
    "IDriver",
    "IExpiringWaits",
    "IMultiplexer",
    "IRuntime",
    "IScheme",
    "ITransactional",
    "Recipe",
]
