"""One spelling for texts that read the same: categories and attributes' names, but never ids."""

import unicodedata

_ODD_SPACES = [0xA0, 0x1680, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000]
# Hints for breaking lines, and marks of direction. The joiners stay: they shape Persian and emoji.
_UNSEEN = [0xAD, 0x200B, 0x2060, 0xFEFF, 0x61C, 0x200E, 0x200F]
_UNSEEN += [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_PLAIN = dict.fromkeys(_ODD_SPACES, " ") | dict.fromkeys(_UNSEEN, "")


def normal_text(text: str) -> str:
    """In NFC, with plain spaces and no invisible marks."""
    if text.isascii():
        return text
    # All those that are replaced count as unprintable, and that is far quicker to ask.
    return unicodedata.normalize("NFC", text if text.isprintable() else text.translate(_PLAIN))


def normal_name(name: str) -> str:
    """An attribute's name, in which case means nothing either."""
    return normal_text(name.lower())
