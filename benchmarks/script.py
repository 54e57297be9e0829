"""The prompt that tells the scripted model what to do, and the tool that every engine offers it.

Peers import this in their own environments, so it uses only the standard library.
"""

import random
import zlib
from typing import NamedTuple

INSTRUCTIONS = "You look things up."


class Script(NamedTuple):
    steps: int = 0
    """Calls to `lookup`, one a reply."""
    size: int = 200
    """Of each result, and of a large argument."""
    then: str = ""
    """A tool to call after those, `calls` times in one reply."""
    calls: int = 1
    answer_size: int = 0
    tokens: int = 0
    """Answer slowly, in this many tokens. Each is the time at which it was sent."""
    earlier: int = 0
    """The turns that must come before this one."""
    checksum: int = 0
    """Of the text under the prompt's first line."""

    @classmethod
    def read(cls, prompt):
        line, _, text = prompt.partition("\n")
        pairs = (word.split("=") for word in line.split())
        script = cls(**{name: value if name == "then" else int(value) for name, value in pairs})
        if script.checksum != zlib.crc32(text.encode()):
            raise ValueError("the message did not arrive whole")
        return script

    def prompt(self, text=""):
        fields = self._replace(checksum=zlib.crc32(text.encode()))._asdict()
        line = " ".join(f"{name}={value}" for name, value in fields.items() if value != self._field_defaults[name])
        return (line or "steps=0") + (text and f"\n{text}")

    @property
    def answer(self):
        return record(0, self.answer_size) if self.answer_size else f"done {self.steps}"


def record(key, size):
    return f"{key}:{random.Random(key).randbytes(size // 2).hex()}"[:size]


async def lookup(key: int, size: int) -> str:
    """Look up a record by its key."""
    return record(key, size)


def expect(found, wanted, what):
    """A figure counts only if the work was done."""
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.200}, and got {found!r:.200}")
