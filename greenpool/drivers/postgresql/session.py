"""Tells the statements whose effect lasts as long as the server's session."""

import re

# Comments stop at a semicolon, so that no text is scanned twice.
_LASTING = re.compile(
    rb";(?:\s|--[^\n;]*+|/\*[^;]*?\*/)*+"
    rb"(?:set\s++(?!local\b|transaction\b|constraints\b)|listen\b|prepare\b|load\b"
    rb"|create\s+(?:or\s+replace\s+|global\s+|local\s+)?temp(?![^;]*\scommit\s+drop))"
)


def changes_session(query: bytes) -> bool:
    """By its text alone: a string in it can pass for such a statement, and what a function does is not seen."""
    text = query.lower()
    return bool(_LASTING.search(b";" + text)) or b"advisory_lock" in text or b"set_config" in text
