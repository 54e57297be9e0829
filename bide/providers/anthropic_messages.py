"""Anthropic's Messages API."""

import json
from typing import Any

from bide.core.data import dump
from bide.core.messages import Image, Part, Text, ToolCall, ToolResult, Usage
from bide.providers.adapter import Adapter
from bide.providers.connections import ANTHROPIC
from bide.providers.draft import Draft, Json, as_text, count
from bide.providers.model import ModelRequest, ToolSchema
from bide.providers.schemas import anthropic_format
from bide.providers.transcript import Transcript, slots

# The API demands a limit. Thinking counts against it, and every current model allows this one.
_MAX_TOKENS = 32_000


class _Transcript(Transcript):
    """Writes blocks, so that neighbours of one role, such as results and the user's next words, share a message.

    The last block and its message are left open, for the adapter to mark and close.
    """

    longest_name = 128
    _role = b""

    def user(self, content: str | list[Part]) -> None:
        parts = [Text(text=content)] if isinstance(content, str) else content
        # The API refuses blank text, and a message with no block.
        said = [part for part in parts if not isinstance(part, Text) or part.text.strip()]
        for part in said or [Text(text="(empty message)")]:
            self._block(b"user", self.part(part))

    def part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
        source = {"type": "url", "url": part.url} if part.url else inline
        if isinstance(part, Image):
            return {"type": "image", "source": source}
        return {"type": "document", "source": source, **({"title": part.filename} if part.filename else {})}

    def assistant(self, text: str, calls: list[ToolCall], kept: Any) -> None:
        for kind, fields, value in slots(text, calls, kept):
            if kind == "opaque":
                self._block(b"assistant", fields)
            elif kind == "call":
                call = {"id": value.id, "name": value.name, "input": value.arguments}
                self._block(b"assistant", {"type": "tool_use", **call})
            elif value.strip():
                self._block(b"assistant", {"type": "text", "text": value})

    def result(self, call_id: str, result: ToolResult) -> None:
        block: Json = {"type": "tool_result", "tool_use_id": call_id}
        if result.status != "ok":
            block.update(is_error=True, content=result.status)
        if result.content.strip():
            block["content"] = result.content
        self._block(b"user", block)

    def _block(self, role: bytes, block: Json) -> None:
        if role == self._role:
            self.json += b"},"
        else:
            self.json += b'%b{"role":"%b","content":[' % (b"}]}," if self._role else b"", role)
        self._role = role
        self.json += dump(block).removesuffix(b"}")


class _Draft(Draft):
    def __init__(self, listening: bool) -> None:
        super().__init__(listening)
        self._usage: Json = {}
        self._inputs: dict[int, Any] = {}

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._read_delta(event["index"], event["delta"])
            case "content_block_start":
                self._read_block(event["index"], event["content_block"])
            case "message_start":
                self._read_totals(event["message"], event["message"].get("usage"))
            case "message_delta":
                self._read_totals(event.get("delta") or {}, event.get("usage"))
            case "message_stop":
                self._end()

    def read_body(self, body: Json) -> None:
        if isinstance(body.get("content"), list):
            self._read_totals(body, body.get("usage"))
            for index, block in enumerate(body["content"]):
                self._read_block(index, block)
            self._end()

    def usage(self) -> Usage:
        read, written = count(self._usage, "cache_read_input_tokens"), count(self._usage, "cache_creation_input_tokens")
        prompt, completion = count(self._usage, "input_tokens") + read + written, count(self._usage, "output_tokens")
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=read,
            cache_write_tokens=written,
        )

    def kept(self) -> list[Json] | None:
        opaque = [part for part in self.parts.values() if part.kind == "opaque"]
        for part in opaque:
            if part.kept["type"] == "thinking":
                part.kept["thinking"] = part.text
            elif part.pieces:
                part.kept["input"] = json.loads(part.text)
        return self.layout() if opaque else None

    def _read_totals(self, message: Json, usage: Json | None) -> None:
        self.model = message.get("model") or self.model
        self.finish = message.get("stop_reason") or self.finish
        # Counts are running totals, and null where an event has no news of one.
        self._usage |= {name: value for name, value in (usage or {}).items() if value is not None}

    def _read_block(self, index: int, block: Json) -> None:
        if index in self.parts:
            raise ValueError("two blocks in one place")
        if block["type"] == "text":
            self.add(self.open(index, "text"), block.get("text"))
        elif block["type"] == "tool_use":
            call = self.open(index, "call")
            call.id, call.name = block.get("id") or "", block.get("name") or ""
            self._inputs[index] = block.get("input")
        else:
            self.add(self.open(index, "opaque", block), block.get("thinking"))
            self.grow(len(as_text(block.get("data"))))

    def _read_delta(self, index: int, delta: Json) -> None:
        part = self.parts.get(index)
        if part is None and "text" in delta:
            part = self.open(index, "text")
        if part is None:
            raise ValueError("a delta for no block")
        if signature := delta.get("signature"):
            part.kept["signature"] = signature
            self.grow(len(signature))
        elif part.kind == "text":
            self.add(part, delta.get("text"))
        else:
            self.add(part, delta.get("partial_json") or delta.get("thinking"))

    def _end(self) -> None:
        for index, given in self._inputs.items():
            if not self.parts[index].pieces:
                self.add(self.parts[index], as_text(given))
        self.whole = self.ended = True


class AnthropicMessages(Adapter):
    """A model behind the Messages API: `"anthropic:ID"`. The API takes no `temperature` or `top_p`."""

    provider = "anthropic"
    _sdk = ANTHROPIC
    _path = "/v1/messages"
    _draft = _Draft
    _transcript = _Transcript
    _params = frozenset({
        "cache_control", "container", "diagnostics", "inference_geo", "max_tokens", "metadata", "output_config",
        "service_tier", "speed", "stop_sequences", "thinking", "tool_choice",
    })  # fmt: skip

    def _fields(self, request: ModelRequest, params: Json, host: str, stream: bool) -> Json:
        budget = (params.get("thinking") or {}).get("budget_tokens", 0)
        if params.get("max_tokens") is None:
            params["max_tokens"] = max(_MAX_TOKENS, budget + 8_000)
        system = request.instructions
        if request.output_schema:
            if format := anthropic_format(request.output_schema):
                params["output_config"] = {**(params.get("output_config") or {}), "format": format}
            else:
                system += f"\n\nAnswer with only a JSON object that fits this schema:\n{request.output_schema}"
        params.pop("cache_control", None)
        if system.strip():
            # This mark serves the agent's other runs.
            params["system"] = [{"type": "text", "text": system, **_cache_mark(request)}]
        return params

    def _opening(self, instructions: str) -> bytes:
        return b""

    def _closing(self, request: ModelRequest) -> bytes:
        # On the last block, because Bedrock and Vertex refuse the top-level field that means the same.
        mark = _cache_mark(request)
        return (b"," + dump(mark).removeprefix(b"{") if mark else b"}") + b"]}"

    @staticmethod
    def _tool(tool: ToolSchema) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": json.loads(tool.parameters)}


def _cache_mark(request: ModelRequest) -> Json:
    control = request.params.get("cache_control", {"type": "ephemeral"})
    return {"cache_control": control} if control else {}
