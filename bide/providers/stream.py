"""Read a response's bytes into a draft, as server-sent events or as one JSON body."""

import json
from codecs import BOM_UTF8
from typing import Any

from pydantic_core import from_json

from bide.core.limits import check_size
from bide.providers.draft import Draft
from bide.providers.failures import Failure, reported

_EVENT_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")


class Reader:
    """Takes a body in chunks cut anywhere. The body's first bytes tell its form, since content types lie."""

    def __init__(self, draft: Draft, content_type: str) -> None:
        self._draft = draft
        self._declared_stream = "event-stream" in content_type
        self._is_stream: bool | None = None
        self._rest = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._data_size = 0

    def feed(self, chunk: bytes) -> None:
        if self._is_stream is None:
            chunk = self._sniff(chunk)
        if self._is_stream and chunk:
            try:
                self._split(chunk)
            except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
                raise Failure("garbled", "sent an event that cannot be read") from None
        else:
            self._rest += chunk
        check_size(len(self._rest) + self._data_size, "The reply so far")

    def close(self) -> None:
        """The body has ended: raise unless it held a whole reply."""
        if self._is_stream:
            self.feed(b"\n\n\n")
        elif self._rest.startswith(b"{"):
            self._read_body()
        if self._draft.whole:
            return
        if self._is_stream or not self._rest or (self._declared_stream and not self._rest.startswith(b"{")):
            raise Failure("cut", "ended its reply early")
        raise Failure(
            "foreign", "answered with something that is no reply", self._rest[:20_000].decode(errors="replace")
        )

    def _sniff(self, chunk: bytes) -> bytes:
        start = (bytes(self._rest) + chunk).removeprefix(BOM_UTF8).lstrip()
        self._rest.clear()
        if len(start) >= len(b"retry:"):
            self._is_stream = start.startswith(_EVENT_FIELDS) or (self._declared_stream and start[:1] != b"{")
        return start

    def _read_body(self) -> None:
        try:
            body = _parse(bytes(self._rest))
            if body.get("error") or "error" in (body.get("object"), body.get("type")):
                raise reported(body)
            self._draft.read_body(body)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise Failure("garbled", "sent a reply that cannot be read") from None

    def _split(self, chunk: bytes) -> None:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Bytes, because str.splitlines also cuts at U+2028, which JSON may hold unescaped.
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._rest:
            lines[0] = bytes(self._rest) + lines[0]
            self._rest.clear()
        self._rest += unfinished
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
                self._data_size += len(line)
            elif not line:
                self._dispatch()
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()

    def _dispatch(self) -> None:
        data, name = b"\n".join(self._data).strip(), self._name
        self._data, self._data_size, self._name = [], 0, b""
        if self._draft.ended:
            return
        if data.startswith(b"{"):
            event = _parse(data)
            if name == b"error" or event.get("error") or "error" in (event.get("type"), event.get("object")):
                raise reported(event)
            self._draft.read_event(event)
        elif name == b"error":
            raise reported(data.decode(errors="replace"))
        elif data == b"[DONE]":
            self._draft.read_done()


def _parse(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        # The fast parser refuses lone surrogates and broken UTF-8, both of which models emit.
        return json.loads(data.decode(errors="replace"))
