"""Find installed fonts that have the glyphs of a text, for Pillow's drawings and Matplotlib's figures."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager, get_data_path

DEFAULT_FONT_FILE = Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf")


def find_font_files(text: str) -> list[Path]:
    """DEFAULT_FONT_FILE, then the fonts of the characters in `text` that it lacks."""
    return list(dict.fromkeys([DEFAULT_FONT_FILE, *filter(None, map(find_character_font, text))]))


def find_font_families(text: str) -> list[str]:
    """The family names of `find_font_files`, for Matplotlib's "font.family"."""
    return [font_manager.get_font(path).family_name for path in find_font_files(text)]


def escape_missing_glyphs(text: str) -> str:
    """`text` with a backslash escape for each character that no installed font has, which would be an empty box."""
    return "".join(
        character if find_character_font(character) else character.encode("unicode_escape").decode()
        for character in text
    )


@cache
def find_character_font(character: str) -> Path | None:
    """The first font that has `character`: DEFAULT_FONT_FILE, then the installed fonts, regular styles first."""
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.style != "normal", font.weight != 400, font.fname)
    )
    # Matplotlib's other fonts are placeholders and mathematical symbols in their own encodings.
    paths = (Path(font.fname) for font in fonts if not font.fname.startswith(get_data_path()))
    for path in (DEFAULT_FONT_FILE, *paths):
        with suppress(OSError):  # removed since Matplotlib listed it
            if font_manager.get_font(path).get_char_index(ord(character)):
                return path
    return None
