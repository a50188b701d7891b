"""Text from a guest, made safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """The text as one line that cannot steer a terminal or forge a log entry, and that encodes as UTF-8.

    Control and format characters, line breaks and surrogates become escapes such as `\\x1b`. Backslashes are kept as
    they are, so a second pass changes nothing.
    """
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode("ascii") for each in text)
