"""Put a reply together from the pieces in which it arrives."""

import json
import math
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from bide.core.data import clip
from bide.core.errors import LimitExceededError
from bide.core.limits import MAX_JSON_DEPTH, check_depth, check_size
from bide.core.messages import FinishReason, Reasoning, Reply, ToolCall, Usage

Json = dict[str, Any]
Kind = Literal["text", "call", "opaque"]

_FINISH_REASONS: dict[FinishReason, str] = {
    "stop": "stop end_turn stop_sequence completed eos eos_token tool_calls function_call tool_use",
    "length": "length model_length max_tokens max_output_tokens model_context_window_exceeded "
    "reasoning_deadline_exceeded incomplete",
    "content_filter": "content_filter refusal sensitive safety recitation",
    "error": "error failed cancelled network_error schema_enforcement_failed malformed_function_call "
    "function_call_filter abort aborted insufficient_system_resource",
}
_FINISH = {word: reason for reason, words in _FINISH_REASONS.items() for word in words.split()}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class DraftPart:
    """Some text, a call, or something that only the provider understands."""

    __slots__ = ("done", "half", "id", "kept", "kind", "name", "pieces")

    def __init__(self, kind: Kind, kept: Json) -> None:
        self.kind = kind
        self.kept = kept
        """The fields that go back to the provider."""
        self.pieces: list[str] = []
        self.half = ""
        """The first half of a surrogate pair, which a server may cut between two pieces."""
        self.id = self.name = ""
        self.done = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Draft(ABC):
    """A reply in progress. Each wire API has a subclass that reads its events."""

    def __init__(self, listening: bool) -> None:
        self.parts: dict[Any, DraftPart] = {}
        self.size = 0
        """Bytes of real content so far. A stream on which this stands still has stalled."""
        self.news: list[tuple[str | None, str]] | None = [] if listening else None
        self.model = self.finish = ""
        self.refused = False
        self.whole = False
        """Whether the reply would be complete if the stream ended here."""
        self.ended = False
        """Whether the stream's last event has come."""

    @abstractmethod
    def read_event(self, event: Json) -> None: ...

    @abstractmethod
    def read_body(self, body: Json) -> None:
        """Read a reply that came in one piece, and set `whole` if it is one."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def kept(self) -> Any:
        """What must go back with this turn beyond its text and calls, if anything."""

    def read_done(self) -> None:  # noqa: B027
        """Read the `[DONE]` line."""

    def open(self, key: Any, kind: Kind, kept: Json | None = None) -> DraftPart:
        part = self.parts[key] = DraftPart(kind, kept or {})
        self.grow(100)
        return part

    def grow(self, size: int) -> None:
        self.size += size
        check_size(self.size, "The reply so far")

    def add(self, part: DraftPart, piece: str | None) -> None:
        if not piece:
            return
        if part.half or not piece.isascii():
            piece, part.half = part.half + piece, ""
            if "\ud800" <= piece[-1] <= "\udbff":
                piece, part.half = piece[:-1], piece[-1]
            piece = mend(piece)
            self.grow(len(piece.encode()))
        else:
            self.grow(len(piece))
        part.pieces.append(piece)
        if self.news is not None and piece and part.kind != "opaque":
            self.news.append((part.name if part.kind == "call" else None, piece))

    def layout(self) -> list[Json]:
        """The order of the parts. Text is given by its length and a call by its place, as the reply holds both."""
        return [
            {"text": part.kept, "length": len(part.text)} if part.kind == "text" else {part.kind: part.kept}
            for part in self.parts.values()
        ]

    def reply(self, model: str, provider: str, origin: str) -> Reply:
        calls: dict[str, ToolCall] = {}
        for part in self.parts.values():
            if part.kind == "call":
                id = mend(part.id) if part.id else ""
                id = id if id.strip() and id not in calls else f"call_{secrets.token_hex(12)}"
                calls[id] = read_call(id, mend(part.name), part.text)
        # Gemini adds a detail after a colon.
        finish = _FINISH.get(self.finish.lower().partition(":")[0] or "stop", "other")
        if finish == "stop":
            finish = "content_filter" if self.refused else "tool_use" if calls else "stop"
        kept = self.kept()
        if kept:
            check_depth(kept, "The reply's reasoning")
        return Reply(
            content="".join([part.text for part in self.parts.values() if part.kind == "text"]),
            tool_calls=list(calls.values()),
            finish_reason=finish,
            usage=self.usage(),
            model=mend(self.model) or model,
            provider=provider,
            reasoning=Reasoning(origin=origin, data=kept) if kept else None,
        )


def mend(text: str) -> str:
    """Join surrogate pairs, and put U+FFFD for a lone half, which UTF-8 cannot hold."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def count(usage: Any, name: str) -> int:
    """A token count. A reply is worth keeping even if its usage is absent or nonsense."""
    number = usage.get(name) if isinstance(usage, dict) else None
    return int(number) if isinstance(number, int | float) and 0 < number < 1e15 else 0


def openai_usage(usage: Json, prompt: str, completion: str) -> Usage:
    """Usage as both OpenAI APIs report it, each under its own two names."""
    read, written, details = count(usage, prompt), count(usage, completion), usage.get(f"{prompt}_details")
    return Usage(
        prompt_tokens=read,
        completion_tokens=written,
        total_tokens=max(count(usage, "total_tokens"), read + written),
        cached_tokens=count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
        cache_write_tokens=count(details, "cache_write_tokens"),
    )


def as_text(arguments: Any) -> str:
    """Arguments as JSON text, which some servers send already parsed."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(literal)
    return number


_parse: Callable[[str], Any] = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def read_call(id: str, name: str, text: str) -> ToolCall:
    """A call from the text of its arguments, marked `malformed` unless that is a JSON object or blank."""
    try:
        arguments = _parse(text) if text.strip() else {}
        if isinstance(arguments, dict):
            if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
                check_depth(arguments, "The arguments")
            if _ESCAPED_SURROGATE.search(text):
                arguments = json.loads(mend(json.dumps(arguments, ensure_ascii=False)))
            return ToolCall(id=id, name=name, arguments=arguments)
    except (ValueError, RecursionError, LimitExceededError):
        pass
    return ToolCall(id=id, name=name, malformed=clip(text, 2_000))
