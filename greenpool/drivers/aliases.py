"""Pool settings that a plain driver spells in its own way, in a URL or as keywords."""

from collections.abc import Mapping

from greenpool.settings import NAMES, read


def take_settings(
    aliases: Mapping[str, str],
    in_url: dict[str, object],
    keywords: dict[str, object],
    settings: Mapping[str, object],
    error: type[Exception] = ValueError,
) -> dict[str, object]:
    """Move the pool's settings out of `in_url` and `keywords`, and return them with `settings`, under our names.

    `aliases` maps the driver's names to ours. Values must be in our units already. A keyword replaces
    the URL's value, but two spellings in one place must agree, or `error` is raised.
    """
    return _take(aliases, in_url, {}, error) | _take(aliases, keywords, settings, error)


def _take(
    aliases: Mapping[str, str], options: dict[str, object], settings: Mapping[str, object], error: type[Exception]
) -> dict[str, object]:
    taken = dict(settings)
    spelt: dict[str, str] = {}
    for option in [option for option in options if option in aliases or option in NAMES]:
        name, value = aliases.get(option, option), options.pop(option)
        if name in taken and read(name, taken[name]) != read(name, value):
            raise error(f"{spelt.get(name, name)} and {option} are the same setting, but have different values")
        taken[name], spelt[name] = value, option
    return taken
