"""How far a reader has come in a run and its subagents, and that as a short string."""

import base64
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field

from bide.core.data import clip
from bide.core.errors import ConfigurationError

_FORMAT = 1


@dataclass(frozen=True)
class Shown:
    """What a reader has been given of the reply in progress."""

    draft: int = 0
    text: int = 0
    crc: int = 0
    """Of those `text` characters, to tell whether the finished reply begins with them."""
    output: int = 0

    def __bool__(self) -> bool:
        return bool(self.text or self.output)


@dataclass
class Place:
    """A point in one workflow's history. Histories that run side by side have no common order, so each has its own."""

    execution: int = 0
    """How many executions came before this one."""
    passed: int = 0
    """The id of the last history event that has been told in full."""
    told: int = 0
    """How many events have been given for the next one."""
    shown: Shown = Shown()
    subagents: dict[int, "Place"] = field(default_factory=dict)
    """By the id of the history event that started each."""


@dataclass
class Cursor:
    place: Place = field(default_factory=Place)
    over: bool = False
    """The reader has had an end that no retry can follow, whatever the history may still gain."""

    def write(self, execution: str) -> str:
        """The checksum covers the root's execution, so that no other run takes the cursor, even under the same id."""
        body = bytearray()
        for number in (2 * _FORMAT + self.over, *_flatten(self.place)):
            while number > 127:
                body.append(number & 127 | 128)
                number >>= 7
            body.append(number)
        body += zlib.crc32(execution.encode() + body).to_bytes(4)
        return base64.urlsafe_b64encode(body).decode().rstrip("=")

    @classmethod
    def read(cls, text: str, run_id: str, executions: list[str]) -> "Cursor":
        try:
            numbers = _numbers(base64.urlsafe_b64decode(text + "==")[:-4])
            cursor = cls(over=bool(next(numbers) % 2), place=_unflatten(numbers))
            if cursor.write(executions[cursor.place.execution]) == text:
                return cursor
        except (ValueError, IndexError, StopIteration, RecursionError):
            pass
        raise ConfigurationError(
            f"{clip(text, 60)!r} is no cursor of run {run_id!r}: it is damaged, or belongs to another run. "
            "Pass the `cursor` of one of this run's events unchanged, or none to read from the start."
        )


def _flatten(place: Place) -> Iterator[int]:
    begun = [(key, each) for key, each in sorted(place.subagents.items()) if each.passed or each.execution]
    yield from (place.execution, place.passed, place.told, 2 * len(begun) + bool(place.shown))
    if place.shown:
        yield from astuple(place.shown)
    previous = 0
    for key, each in begun:
        yield key - previous
        yield from _flatten(each)
        previous = key


def _unflatten(numbers: Iterator[int]) -> Place:
    place = Place(next(numbers), next(numbers), next(numbers))
    begun, has_shown = divmod(next(numbers), 2)
    if has_shown:
        place.shown = Shown(next(numbers), next(numbers), next(numbers), next(numbers))
    key = 0
    for _ in range(begun):
        key += next(numbers)
        place.subagents[key] = _unflatten(numbers)
    return place


def _numbers(body: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in body:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield number
            number = shift = 0
        elif shift > 64:
            return
