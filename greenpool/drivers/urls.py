"""What the Redis and PostgreSQL URLs have in common."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from greenpool.settings import NAMES, suggest

ESCAPE = "bad URL: write any of : / ? # @ % in a user name or password with urllib.parse.quote(text, safe='')"
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)


def split_query(url: str) -> tuple[str, dict[str, str]]:
    """The URL before its `?`, and its options by lower-case name, with their values still quoted."""
    address, _, query = url.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    port = re.search(r":([^:/@\]]*)$", address)
    cut_password = "@" in query and port is not None and not port[1].isdigit()
    if cut_password or not all(equals and unquote(name).isidentifier() for name, equals, _ in pairs):
        # Most likely the rest of a password, so none of it is shown.
        raise ValueError(f"{ESCAPE}, and each option as name=value")
    return address, {unquote(name).lower(): value for name, _, value in pairs}


def boolean(name: str, value: object) -> bool:
    read = _BOOLEANS.get(str(value).strip().lower())
    if read is None:
        raise ValueError(f"{name} must be true or false")
    return read


def refuse_unknown(given: Iterable[str], known: Iterable[str], library: str) -> None:
    names = {*known}
    for name in given:
        if name not in names:
            raise TypeError(f"unknown {library} option {name!r}{suggest(name, names | NAMES)}")
