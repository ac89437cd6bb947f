"""The `mongodb://` and `mongodb+srv://` schemes."""

from collections.abc import Mapping, Sequence
from typing import Any

from zope.interface import implementer

from greenpool.drivers.mongo import options as mongo_options
from greenpool.drivers.mongo.config import config_for
from greenpool.drivers.mongo.driver import MongoDriver
from greenpool.interfaces import IScheme, Recipe

DEFAULT_PORT = 27017


def recipe_for(
    host: str | Sequence[str], port: int | str, options: Mapping[str, Any], settings: Mapping[str, Any]
) -> Recipe:
    target, normal = mongo_options.read(host, port, options, settings)
    return Recipe(
        label=target.url.removesuffix("/"),
        identity=(target.url, target.values, target.credentials, target.batch),
        settings=normal,
        make_driver=lambda digest: MongoDriver(config_for(target, normal, digest)),
    )


@implementer(IScheme)
class MongoScheme:
    def parse(self, url: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Recipe:
        rest = dict(options)
        return recipe_for(url, rest.pop("port", None) or DEFAULT_PORT, rest, settings)
