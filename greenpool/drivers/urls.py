"""What the Redis and PostgreSQL URLs have in common."""

import re
from collections.abc import Iterable, MutableMapping
from typing import TypeVar
from urllib.parse import unquote

from greenpool.runtime import log
from greenpool.settings import NAMES, suggest

T = TypeVar("T")

ESCAPE = "bad URL: write any of : / ? # @ & % in a user name or password with urllib.parse.quote(text, safe='')"
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)
# Where the rest of a password can pass for options: between a `?` and an `@`, or after `password=`.
_MAYBE_SECRET = re.compile(r"\?.*@.*|password\s*=.*", re.IGNORECASE | re.DOTALL)


def split_query(url: str) -> tuple[str, dict[str, str]]:
    """The URL before its `?`, and its options by lower-case name, with their values still quoted.

    An option that is given twice has the value and the place of its last mention.
    """
    address, _, query = url.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    port = re.search(r":([^:/@\]]*)$", address)
    cut_password = "@" in query and port is not None and not port[1].isdigit()
    if cut_password or not all(equals and unquote(name).isidentifier() for name, equals, _ in pairs):
        # Most likely the rest of a password, so none of it is shown.
        raise ValueError(f"{ESCAPE}, and each option as name=value")
    options: dict[str, str] = {}
    for quoted, _, value in pairs:
        options.pop(name := unquote(quoted).lower(), None)
        options[name] = value
    return address, options


def boolean(name: str, value: object) -> bool:
    read = _BOOLEANS.get(str(value).strip().lower())
    if read is None:
        raise ValueError(f"{name} must be true or false")
    return read


def refuse_unknown(given: Iterable[str], known: Iterable[str], library: str, url: str = "") -> None:
    """Raise for the first unknown name. It is not shown if it may be a piece of a password in `url`."""
    names = {*known}
    for name in given:
        if name not in names:
            hint = suggest(name, names | NAMES)
            if _may_be_secret(name, url):
                raise TypeError(f"{ESCAPE}. Or else an unknown {library} option follows the password{hint}")
            raise TypeError(f"unknown {library} option {name!r}{hint}")


def drop_foreign(options: MutableMapping[str, T], names: Iterable[str], library: str) -> None:
    """Remove, with a warning, the options that other tools put into a URL and that change nothing here."""
    if dropped := sorted(options.keys() & set(names)):
        for name in dropped:
            del options[name]
        log.warning("the %s URL has options of other tools, which are ignored: %s", library, ", ".join(dropped))


def _may_be_secret(name: str, url: str) -> bool:
    part = _MAYBE_SECRET.search(url)
    return part is not None and name.lower() in unquote(part[0]).lower()
