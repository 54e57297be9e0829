"""Find the JSON in a reply that may also hold fences, prose and thoughts. When in doubt, find none."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from bide.core.errors import LimitExceededError
from bide.core.limits import check_depth

_BRACKET = re.compile(r"[{}\[\]]")
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[{}\[\]]')
_FENCE = re.compile(r"```\s*+(?:json\w*+)?", re.IGNORECASE)
_FENCE_END = re.compile(r"\s*+(?:```|\Z)")
_MEANT_AS_JSON = re.compile(r'.[^"{\[]*+["{\[]|\{[^:]*+:')
# In a sentence, these are a footnote, a tick box or a figure of speech.
_ASIDE = re.compile(r"\[\s*+\d*+\s*+\]|\{\s*+\}")


def json_in(text: str) -> list[Any]:
    """The whole reply if it is JSON, or else its outermost objects and arrays."""
    text = text.lstrip("\ufeff").strip()
    if whole := _parsed(text):
        return whole
    if text.startswith("<think>") or ("</think>" in text and "<think>" not in text):
        text = text.partition("</think>")[2].strip()
    fence = _FENCE.match(text)
    return _parsed(text[fence.end() :].removesuffix("```") if fence else text) or _among_prose(text)


def _among_prose(text: str) -> list[Any]:
    """Beside a broken value, a sound one may be a part of it or a mere example. Then only a fence vouches for one."""
    found: list[tuple[Any, bool]] = []
    doubt, at = False, 0
    for start, end in _spans(text):
        span, (_, newline, line) = text[start:end], text[at:start].rstrip().rpartition("\n")
        fenced = bool((newline or not at) and _FENCE.fullmatch(line.lstrip()))
        if value := _parsed(span):
            if fenced and _FENCE_END.match(text, end):
                found.append((value[0], True))
            elif not _ASIDE.fullmatch(span):
                found.append((value[0], False))
        elif span in ("}", "]") or _MEANT_AS_JSON.match(span):
            if fenced or (end == len(text) and len(span) > 1):
                return []
            doubt = True
        at = end
    return [value for value, fenced in found if fenced or not doubt]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """From each outermost bracket to its partner or the text's end, in one pass. A stray closing one stands alone."""
    at = 0
    while opening := _BRACKET.search(text, at):
        depth, at = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
            if depth <= 0:
                at = token.end()
                break
        yield opening.start(), at


def _parsed(text: str) -> list[Any]:
    try:
        value = from_json(text.strip().encode(errors="replace"), allow_inf_nan=False)
        check_depth(value, "The answer")
    except (ValueError, LimitExceededError):
        return []
    return [value]
