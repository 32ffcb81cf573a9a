"""Users' names as single lines of text."""

import re

from ..data.io.fonts import escape_missing_glyphs


def escape_control_characters(text: str) -> str:
    r"""`text` with control characters, line separators and lone surrogates as Python escapes, such as \r and \x1b."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def format_label(name: str, max_length: int = 28) -> str:
    """`name` for a figure: drawable with the installed fonts, and shortened in the middle to `max_length`."""
    if len(name) > max_length:
        name = f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    return escape_missing_glyphs(escape_control_characters(name))
