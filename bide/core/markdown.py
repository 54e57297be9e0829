"""Keep text from users, tools and models as text in the Temporal UI.

It shows the summary of an activity or a timer as it is, and renders a workflow's summary and details as Markdown.
"""

import re


def plain(text: str, size: int = 150) -> str:
    """One printable line of at most `size` bytes, since Temporal's limits count those."""
    line = text[: size + 1]
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " for c in line)
    data = line.encode()
    return line if len(data) <= size else data[: size - 3].decode(errors="ignore") + "…"


def verbatim(text: str, size: int = 150) -> str:
    """Markdown that shows this line. A code span, because backslashes stop neither links nor curled quotes."""
    line = plain(text, size)
    if re.fullmatch(r"[^\W_]+([_-][^\W_]+)*", line):
        return line
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}"
