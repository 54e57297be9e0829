"""The Temporal UI renders summaries as Markdown. Text from users, tools and models must stay text there."""

import re

from bide.core.data import clip

_SYNTAX = re.compile(r"[\\`*\[\]<>~|&#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def plain(text: str, length: int = 150) -> str:
    """One line that Markdown leaves as it is."""
    line = clip(text, length)
    return _SYNTAX.sub(r"\\\g<0>", line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line))
