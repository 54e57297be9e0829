"""OpenAI's Chat Completions API, as OpenAI and the many compatible servers speak it."""

import re
from typing import Any

from bide.core.data import digest, dump
from bide.core.messages import Image, Part, Text, ToolCall, ToolResult, Usage
from bide.providers.adapter import Adapter
from bide.providers.connections import OPENAI
from bide.providers.draft import Draft, DraftPart, Json, Kind, as_text, openai_usage, read_call
from bide.providers.failures import reported
from bide.providers.model import ModelRequest, ToolSchema
from bide.providers.schemas import openai_format, openai_schema
from bide.providers.transcript import Transcript, data_url

_SIGNATURES = ("extra_content", "thought_signature")


class _Transcript(Transcript):
    def part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Image):
            return {"type": "image_url", "image_url": {"url": data_url(part)}}
        return {"type": "file", "file": {"filename": part.filename or "document.pdf", "file_data": data_url(part)}}

    def assistant(self, text: str, calls: list[ToolCall], kept: Any) -> None:
        kept = kept or {}
        message = {**kept.get("message", {}), "role": "assistant", "content": text or None}
        if calls:
            message["tool_calls"] = [
                {
                    **kept.get("calls", {}).get(str(place), {}),
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": dump(call.arguments).decode()},
                }
                for place, call in enumerate(calls)
            ]
        self.write(message)

    def result(self, call_id: str, result: ToolResult) -> None:
        self.write({"role": "tool", "tool_call_id": call_id, "content": result.content})


class _Draft(Draft):
    def __init__(self, listening: bool) -> None:
        super().__init__(listening)
        self._usage: Json = {}
        self._signatures: Json = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._calls: dict[Any, DraftPart] = {}
        self._answered = False

    def read_event(self, event: Json) -> None:
        self.model = event.get("model") or self.model
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise reported(choice)
            self._answered = True
            if delta := choice.get("delta"):
                self._read_message(delta, streamed=True)
            elif not self.parts and (message := choice.get("message")):
                self._read_message(message, streamed=False)
            if finish := choice.get("finish_reason"):
                # Some servers add a last "stop" after the real reason.
                self.finish = self.finish if finish == "stop" and self.finish else finish
                self.whole = True

    def read_done(self) -> None:
        self.whole = self.ended = self._answered

    def read_body(self, body: Json) -> None:
        if body.get("choices") and body["choices"][0].keys() & {"message", "error"}:
            self.read_event({**body, "choices": body["choices"][:1]})
            self.whole = True

    def usage(self) -> Usage:
        return openai_usage(self._usage, "prompt_tokens", "completion_tokens")

    def kept(self) -> Json:
        calls = [part for part in self.parts.values() if part.kind == "call"]
        message = dict(self._signatures)
        if self._details:
            message["reasoning_details"] = [
                {**detail, _wording(detail): "".join(pieces)} if pieces else detail for detail, pieces in self._details
            ]
        # OpenRouter's `reasoning` only repeats its details.
        for name in ("reasoning_content",) if self._details else ("reasoning_content", "reasoning"):
            # DeepSeek wants the field back on a turn with calls even when it was empty.
            if name in self.parts and (self.parts[name].pieces or (calls and name == "reasoning_content")):
                message[name] = self.parts[name].text
        signed = {str(place): call.kept for place, call in enumerate(calls) if call.kept}
        return {name: value for name, value in (("message", message), ("calls", signed)) if value}

    def _add(self, name: str, kind: Kind, piece: str) -> None:
        self.add(self.parts.get(name) or self.open(name, kind), piece)

    def _read_message(self, message: Json, streamed: bool) -> None:
        for name, value in message.items():
            if name in ("reasoning_content", "reasoning"):
                if isinstance(value, str):
                    self._add(name, "opaque", value)
            elif not value:
                continue
            elif name == "content":
                self._read_content(value)
            elif name == "tool_calls":
                for call in value:
                    self._read_call(call, streamed)
            elif name == "function_call":
                self._read_call({"function": value}, streamed)
            elif name == "refusal":
                self.refused = True
                self._add("content", "text", value)
            elif name == "reasoning_details":
                for detail in value:
                    self._read_detail(detail)
            elif name in _SIGNATURES:
                self._keep(self._signatures, name, value)

    def _keep(self, kept: Json, name: str, value: Any) -> None:
        if kept.get(name) != value:
            kept[name] = value
            self.grow(len(as_text(value)))

    def _read_content(self, content: str | list[Json]) -> None:
        if isinstance(content, str):
            self._add("content", "text", content)
            return
        for part in content:
            if part.get("type") in ("text", "refusal"):
                self.refused |= part["type"] == "refusal"
                self._add("content", "text", part.get(part["type"]) or "")
            elif thought := part.get("thinking") or part.get("summary"):
                self.grow(len(as_text(thought)))

    def _read_detail(self, piece: Json) -> None:
        """OpenRouter streams each reasoning block in pieces, and its signature last."""
        wording = _wording(piece)
        last = self._details[-1][0] if self._details else {}
        same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
        if not (last and same and wording and not (last.get("signature") and piece.get(wording))):
            self._details.append(({}, []))
        detail, pieces = self._details[-1]
        for name, value in piece.items():
            if name == wording and value:
                pieces.append(value)
                self.grow(len(value))
            elif value or name not in detail:
                self._keep(detail, name, value)

    def _read_call(self, piece: Json, streamed: bool) -> None:
        function = piece.get("function") or {}
        index, id, name = piece.get("index"), str(piece.get("id") or ""), function.get("name") or ""
        arguments = as_text(function.get("arguments"))
        if not (id or name or arguments or any(map(piece.get, _SIGNATURES))):
            return
        call = (self._calls.get((index, id)) or self._calls.get(index)) if streamed else None
        if call is None or _starts_another(call, index, id, name, arguments):
            call = self.open(len(self.parts), "call")
        self._calls[index] = self._calls[None] = call
        if id and not call.id:
            call.id = id
            self._calls[index, id] = call
        if name and name != call.name:
            call.name += name
            self.grow(len(name))
        for field in _SIGNATURES:
            if piece.get(field):
                self._keep(call.kept, field, piece[field])
        self.add(call, arguments)


def _wording(detail: Json) -> str:
    return {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""), "")


def _starts_another(call: DraftPart, index: Any, id: str, name: str, arguments: str) -> bool:
    """Tell calls apart on servers that give them all one index, or none, and perhaps no ids either."""
    if id and call.id and id != call.id:
        return bool(name) or index is None
    if not name or not call.name:
        return False
    if name != call.name:
        return index is None or bool(call.pieces)
    ended = bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")
    return ended and arguments.lstrip().startswith("{") and read_call("", "", call.text).malformed is None


class OpenAIChat(Adapter):
    """A model behind Chat Completions: `"openai-chat:ID"`."""

    provider = "openai-chat"
    _sdk = OPENAI
    _path = "/chat/completions"
    _draft = _Draft
    _transcript = _Transcript
    _params = frozenset({
        "audio", "frequency_penalty", "logit_bias", "logprobs", "max_completion_tokens", "max_tokens", "metadata",
        "modalities", "moderation", "parallel_tool_calls", "prediction", "presence_penalty", "prompt_cache_key",
        "prompt_cache_options", "prompt_cache_retention", "reasoning_effort", "response_format", "safety_identifier",
        "seed", "service_tier", "stop", "stop_sequences", "store", "temperature", "tool_choice", "top_logprobs",
        "top_p", "user", "verbosity", "web_search_options",
    })  # fmt: skip

    def _fields(self, request: ModelRequest, params: Json, host: str, stream: bool) -> Json:
        official = host.endswith("api.openai.com")
        if stop := params.pop("stop_sequences", None):
            params["stop"] = stop
        # OpenAI's reasoning models refuse max_tokens, and most other servers ignore its successor.
        if official or host.endswith(".openai.azure.com") or re.match(r"gpt-[5-9]|o\d", self.id):
            params.setdefault("max_completion_tokens", params.pop("max_tokens", None))
        if official and request.cache_key:
            params.setdefault("prompt_cache_key", digest(request.cache_key))
        if request.output_schema:
            params["response_format"] = {"type": "json_schema", "json_schema": openai_format(request.output_schema)}
        return {"stream_options": {"include_usage": True} if stream else None, **params}

    @staticmethod
    def _tool(tool: ToolSchema) -> Json:
        function = {"name": tool.name, "description": tool.description, "parameters": openai_schema(tool.parameters)}
        return {"type": "function", "function": function}

    def _call_id(self, host: str) -> re.Pattern[str]:
        mistral = re.search("[sx]tral", f"{host} {self.id}", re.IGNORECASE)
        return re.compile("[A-Za-z0-9]{9}" if mistral else "[A-Za-z0-9_.:-]{1,40}")
