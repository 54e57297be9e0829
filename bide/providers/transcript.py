"""Serialise a conversation for one wire API, each message once however many steps follow."""

import base64
import hashlib
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, ClassVar
from urllib.parse import unquote_to_bytes
from weakref import ref

from bide.core.data import dump
from bide.core.errors import ConfigurationError
from bide.core.messages import File, Image, Message, Part, Reply, Text, ToolCall, ToolResult, UserMessage
from bide.providers.draft import Json, Kind

Slot = tuple[Kind, Json, Any]
"""A part of a past reply: its kind, the fields that the provider wants back, and its text or call."""

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Transcript(ABC):
    """The messages sent so far, as the inside of a JSON array. Each wire API has a subclass that writes them."""

    longest_name: ClassVar[int] = 64

    def __init__(self, origin: str, call_id: re.Pattern[str]) -> None:
        self.origin = origin
        self.json = bytearray()
        self.written: list[ref[Message]] = []
        self._call_id = call_id
        self._used_ids: set[str] = set()
        self._unanswered: deque[str] = deque()

    def user(self, content: str | list[Part]) -> None:
        self.write(
            {"role": "user", "content": content if isinstance(content, str) else [*map(self.part, content)] or ""}
        )

    @abstractmethod
    def part(self, part: Part) -> Json: ...

    @abstractmethod
    def assistant(self, text: str, calls: list[ToolCall], kept: Any) -> None: ...

    @abstractmethod
    def result(self, call_id: str, result: ToolResult) -> None: ...

    def write(self, item: Json) -> None:
        if self.json:
            self.json += b","
        self.json += dump(item)

    def append(self, message: Message) -> None:
        if isinstance(message, ToolResult):
            self.result(self._unanswered.popleft() if self._unanswered else message.call_id, message)
        elif isinstance(message, UserMessage):
            self.user(message.content if isinstance(message.content, str) else _readable(message.content))
        elif message.tool_calls or message.content.strip():
            self._append_reply(message)

    def _append_reply(self, reply: Reply) -> None:
        calls = [self._valid(call) for call in reply.tool_calls]
        self._unanswered = deque(call.id for call in calls)
        own = reply.reasoning.data if reply.reasoning and reply.reasoning.origin == self.origin else None
        self.assistant(reply.content, calls, own)

    def _valid(self, call: ToolCall) -> ToolCall:
        """The call with an id and a name that this API accepts, and the same ones in every later request."""
        id = call.id
        while id in self._used_ids or not self._call_id.fullmatch(id):
            # Nine letters and digits suit every API.
            id = hashlib.sha256(dump([id, len(self._used_ids)])).hexdigest()[:9]
        self._used_ids.add(id)
        name = _NOT_IN_A_NAME.sub("_", call.name)[: self.longest_name] or "unnamed"
        return call if (id, name) == (call.id, call.name) else call.model_copy(update={"id": id, "name": name})


class Transcripts:
    """One transcript for each conversation whose first message is still alive. It keeps no message alive."""

    def __init__(self) -> None:
        self._by_first: dict[int, tuple[ref[Message], Transcript]] = {}

    def wrap(
        self, head: bytes, messages: Sequence[Message], tail: bytes, origin: str, new: Callable[[], Transcript]
    ) -> bytes:
        """A request body, with the messages between `head` and `tail`."""
        known, key = self._by_first, id(messages[0])
        # Taken out while in use, so that neither another thread nor an error can leave half a message in it.
        _, transcript = known.pop(key, (None, None))
        if (
            transcript is None
            or transcript.origin != origin
            or len(transcript.written) > len(messages)
            # A live object has one plain weak reference, so this compares the messages by identity.
            or not all(map(is_, transcript.written, map(ref, messages)))
        ):
            transcript = new()
        for message in messages[len(transcript.written) :]:
            transcript.append(message)
            transcript.written.append(ref(message))
        if not transcript.json:
            raise ConfigurationError("The model was given no message to answer. Add one with the role 'user'.")
        body = b"".join((head, transcript.json, tail))
        known[key] = ref(messages[0], lambda _: known.pop(key, None)), transcript
        return body


def slots(text: str, calls: list[ToolCall], layout: list[Json] | None) -> list[Slot]:
    """A past reply in its first order. One that was edited since then no longer fits, and goes without reasoning."""
    if (
        not layout
        or sum(entry.get("length", 0) for entry in layout) != len(text)
        or sum("call" in entry for entry in layout) != len(calls)
    ):
        layout = [{"text": {}, "length": len(text)}, *({"call": {}} for _ in calls)]
    found: list[Slot] = []
    start, remaining = 0, iter(calls)
    for entry in layout:
        if "text" in entry:
            found.append(("text", entry["text"], text[start : start + entry["length"]]))
            start += entry["length"]
        elif "call" in entry:
            found.append(("call", entry["call"], next(remaining)))
        else:
            found.append(("opaque", entry["opaque"], ""))
    # Providers refuse reasoning that leads to nothing, as in a reply that was cut off.
    while found and found[-1][0] != "call" and not found[-1][2].strip():
        found.pop()
    return found


def data_url(part: Image | File) -> str:
    return part.url or f"data:{part.media_type};base64,{part.data}"


def _readable(parts: list[Part]) -> list[Part]:
    return [_readable_part(part) for part in parts if not isinstance(part, Text) or part.text]


def _readable_part(part: Part) -> Part:
    """The part in the form that most APIs take: an image file as an image, a text file as text."""
    if isinstance(part, Text):
        return part
    if part.url and part.url.startswith("data:"):
        header, _, payload = part.url[5:].partition(",")
        data = payload if header.endswith(";base64") else base64.b64encode(unquote_to_bytes(payload)).decode()
        media_type = header.partition(";")[0] or "text/plain"
        part = part.model_copy(update={"url": None, "data": data, "media_type": media_type})
    media_type = (part.media_type or "").partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    if part.data is not None and re.fullmatch(r"text/.*|.*[/+](json|xml|yaml)", media_type):
        text = base64.b64decode(part.data).decode("utf-8-sig", "replace")
        return Text(text=f"[file {part.filename or media_type}]\n{text}")
    kind = Image if media_type.startswith("image/") else type(part)
    return kind(url=part.url, data=part.data, media_type=media_type or None, filename=part.filename)
