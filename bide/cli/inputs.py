"""Read what a person types or pipes in: text, JSON, pairs, and an answer whose meaning depends on its question."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import IO, Any

import click

_TRUTHS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}


def read_text(file: IO[bytes]) -> str:
    data = file.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise click.UsageError(f"{file.name} is not Unicode text (byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def given(text: str | None, file: IO[bytes] | None, option: str) -> str | None:
    """The text of an option that also has a `-file` form."""
    if file is None:
        return text
    if text is not None:
        raise click.UsageError(f"Give {option} or {option}-file, not both.")
    if not (text := read_text(file)):
        raise click.UsageError(f"{file.name} is empty. If you mean an empty text, pass {option} ''.")
    return text


def parse_json(text: str, option: str, number: Callable[[str], Any] | None = None) -> Any:
    try:
        return json.loads(text, parse_constant=_finite, parse_float=number or _finite, object_pairs_hook=_unique)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise click.UsageError(
            f"""{option} is not JSON: {error}. Write it like {{"name": "text"}}, inside single quotes in a shell."""
        ) from None


def json_object(text: str | None, option: str) -> dict[str, Any] | None:
    if text is None:
        return None
    if not isinstance(value := parse_json(text, option), dict):
        raise click.UsageError(f"""{option} takes a JSON object, like '{{"name": "text"}}'.""")
    return value


def pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals) or found.setdefault(name, value) != value:
            raise click.BadParameter(f"write NAME=VALUE, with each name once, not {text!r}.")
    return found or None


def answer_value(text: str, schema: dict[str, Any]) -> Any:
    """The first reading of the text that fits the schema: for a question that asks for text, the text as typed."""
    from bide.core.validation import schema_problems

    as_json, is_text = [], schema.get("type") == "string"
    with suppress(click.UsageError):
        as_json.append(parse_json(text, "--value"))
        # Digits that a float would lose go as text, which a Decimal takes. A place that would take even a list has
        # no type, and there a number stays one.
        if schema_problems(parse_json(text, "--value", partial(_float_or, list)), schema):
            as_json.insert(0, parse_json(text, "--value", partial(_float_or, str)))
    readings = [text, *as_json] if is_text else [*as_json, text]
    if (word := text.strip().lower()) in _TRUTHS:
        readings.append(_TRUTHS[word])
    for reading in readings:
        if not schema_problems(reading, schema):
            return reading
    # Nothing fits, and the complaint should be about the reading that was meant.
    is_json = schema.get("type") in ("object", "array") or (text.lstrip().startswith(("{", "[")) and not is_text)
    return parse_json(text, "--value") if is_json else readings[0]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number


def _float_or(if_rounded: Callable[[str], Any], text: str) -> Any:
    number = _finite(text)
    return number if Decimal(repr(number)) == Decimal(text) else if_rounded(text)


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(items)) < len(items):
        raise ValueError("an object has the same name twice")
    return found
