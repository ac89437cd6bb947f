"""The `mongodb://` and `mongodb+srv://` schemes."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from zope.interface import implementer

from greenpool.drivers.mongo import config, mocks
from greenpool.drivers.mongo.client import recipe_for
from greenpool.interfaces import IScheme, Recipe

DEFAULT_PORT = 27017


def _surroundings() -> object:
    return config.surroundings(), id(mocks.current())


@implementer(IScheme)
class MongoScheme:
    def parse(self, url: str, options: Mapping[str, object], settings: Mapping[str, object]) -> Recipe:
        rest = dict(options)
        recipe = recipe_for(url, cast(int, rest.pop("port", None) or DEFAULT_PORT), rest, settings)
        if (mock := mocks.current()) is not None:
            driver = mocks.MockDriver(mock, url, options)
            recipe = dataclasses.replace(recipe, identity=(recipe.identity, id(mock)), make_driver=lambda _: driver)
        return dataclasses.replace(recipe, surroundings=_surroundings)
