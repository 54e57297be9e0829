"""The stated limits, and the quick refusal of what is past them. docs/limits.md gives the reasons."""

from typing import Any

from bide.core.errors import LimitExceededError

MAX_VALUE_BYTES = 100_000_000
MAX_JSON_DEPTH = 64
MAX_CALLS_PER_REPLY = 500
MAX_QUESTIONS_PER_CALL = 1_000
MODEL_TIMEOUT = 3_600
LONGEST_WAIT = 50 * 365 * 86_400.0


def check_size(size: int, what: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise LimitExceededError(
            f"{what} is {size / 1e6:.0f} MB, and the limit for one value is {MAX_VALUE_BYTES // 10**6} MB. "
            "Keep the data elsewhere and pass a reference to it."
        )


def check_text(value: Any, what: str) -> None:
    """Refuse huge text by its length alone, since measuring it as JSON takes three times its memory."""
    if isinstance(value, str):
        check_size(len(value), what)


def check_depth(value: Any, what: str) -> None:
    """Refuse JSON nested so deeply that a parser further on would."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        if not containers:
            return
        level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
    raise LimitExceededError(f"{what} is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
