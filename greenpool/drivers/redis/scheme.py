"""The `redis://`, `rediss://`, `unix://` and `redis+sentinel://` schemes."""

from collections.abc import Mapping

from zope.interface import implementer

from greenpool.drivers.redis.client import recipe
from greenpool.drivers.redis.options import read_url
from greenpool.interfaces import IScheme, Recipe


@implementer(IScheme)
class RedisScheme:
    def parse(self, url: str, options: Mapping[str, object], settings: Mapping[str, object]) -> Recipe:
        return recipe(read_url(url), dict(options), settings, url)
