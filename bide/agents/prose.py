"""Find the JSON in a reply that may also hold fences, prose and thoughts."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from bide.core.errors import LimitExceededError
from bide.core.limits import check_depth

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[{}\[\]]')


def json_in(text: str) -> list[Any]:
    """The whole reply if it is JSON; else its fenced blocks that are; else its outermost objects and arrays."""
    text = text.lstrip("\ufeff").strip()
    if text.startswith("<think>"):
        text = text.partition("</think>")[2]
    fenced = (re.sub(r"\A[A-Za-z]\w*(?=\s|[{\[])", "", block) for block in text.split("```")[1:-1:2])
    return _parsed([text]) or _parsed(fenced) or _parsed(_outermost(text))


def _parsed(candidates: Any) -> list[Any]:
    values = []
    for candidate in candidates:
        with suppress(ValueError, LimitExceededError):
            value = from_json(candidate.strip().encode(errors="replace"), allow_inf_nan=False)
            check_depth(value, "The answer")
            values.append(value)
    return values


def _outermost(text: str) -> Iterator[str]:
    """Balanced spans, in one pass. What lies inside a broken or unfinished one is never taken for the answer."""
    opening = re.compile(r'\{\s*["}]|\[\s*[\[\]{"\d-]')
    at = 0
    while found := opening.search(text, at):
        depth = 0
        for token in _TOKEN.finditer(text, found.start()):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if depth == 0:
                at = token.end()
                yield text[found.start() : at]
                break
        else:
            return
