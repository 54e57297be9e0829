"""OpenAI's Responses API, with the conversation kept by bide and not by the provider."""

import re
from typing import Any, get_args

from bide.core.data import digest, dump
from bide.core.messages import Image, Part, Reply, Text, ToolCall, ToolResult, Usage
from bide.providers.adapter import Adapter
from bide.providers.connections import OPENAI
from bide.providers.draft import Draft, DraftPart, Json, Kind, as_text, mend, openai_usage
from bide.providers.failures import reported
from bide.providers.model import Listener, ModelRequest, ToolSchema
from bide.providers.schemas import openai_format, openai_schema
from bide.providers.transcript import Transcript, data_url, slots

_DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.function_call_arguments.delta": "call",
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled", "response.done")


class _Transcript(Transcript):
    def part(self, part: Part) -> Json:
        if isinstance(part, Text):
            return {"type": "input_text", "text": part.text}
        if isinstance(part, Image):
            return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        if part.url:
            return {"type": "input_file", "file_url": part.url}
        return {"type": "input_file", "filename": part.filename or "document.pdf", "file_data": data_url(part)}

    def assistant(self, text: str, calls: list[ToolCall], kept: Any) -> None:
        after_reasoning = False
        for kind, fields, value in slots(text, calls, kept):
            if kind == "opaque":
                self.write(fields)
            elif kind == "call":
                call = {"call_id": value.id, "name": value.name, "arguments": dump(value.arguments).decode()}
                self.write({"type": "function_call", **fields, **call})
            elif "id" in fields and (value or after_reasoning):
                content = [{"type": "output_text", "text": value, "annotations": []}]
                self.write(
                    {"type": "message", "role": "assistant", "status": "completed", **fields, "content": content}
                )
            elif value:
                self.write({"type": "message", "role": "assistant", **fields, "content": value})
            after_reasoning = kind == "opaque"

    def result(self, call_id: str, result: ToolResult) -> None:
        self.write({"type": "function_call_output", "call_id": call_id, "output": result.content})


def _kind(item: Json) -> Kind:
    return "text" if item["type"] == "message" else "call" if item["type"] == "function_call" else "opaque"


class _Draft(Draft):
    def __init__(self, listening: bool) -> None:
        super().__init__(listening)
        self._usage: Json = {}
        self._known: dict[tuple[Any, ...], DraftPart] = {}

    def read_event(self, event: Json) -> None:
        type = event.get("type") or ""
        if type.endswith(".delta"):
            if not (delta := event.get("delta")):
                return
            if kind := _DELTAS.get(type):
                self.refused |= type == "response.refusal.delta"
                place, id = event.get("output_index"), event.get("item_id")
                part = self._known.get((kind, place, id)) or self._find(kind, place, [id])
                if not part.done:
                    self.add(part, delta)
            else:
                self.grow(len(delta))
        elif type in ("response.output_item.added", "response.output_item.done"):
            item, done = event["item"], type.endswith("done")
            ids = [item.get("id"), item.get("call_id")]
            self._read_item(self._find(_kind(item), event.get("output_index"), ids, new=not done), item, done)
        elif type in _ENDINGS:
            self.read_body({"status": type.removeprefix("response."), "output": [], **event["response"]})
            self.whole = self.ended = True

    def read_body(self, body: Json) -> None:
        status = body.get("status") or "completed"
        if body.get("error") or status == "failed":
            raise reported(body.get("error"))
        if "output" not in body or status in ("queued", "in_progress"):
            return
        self._read_output(body["output"] or [])
        self.model = body.get("model") or ""
        self._usage = body.get("usage") or {}
        self.finish = (body.get("incomplete_details") or {}).get("reason") or status.replace("done", "completed")
        self.whole = True

    def usage(self) -> Usage:
        return openai_usage(self._usage, "input_tokens", "output_tokens")

    def kept(self) -> list[Json] | None:
        # With nothing stored at the provider, reasoning that has only an id cannot be sent back.
        self.parts = {
            place: part
            for place, part in self.parts.items()
            if part.kind != "opaque" or part.kept.get("encrypted_content") or part.kept.get("content")
        }
        parts = self.parts.values()
        if all(part.kind != "opaque" for part in parts):
            # An item's id ties it to its reasoning, and serves nothing without.
            for part in parts:
                part.kept.pop("id", None)
        return self.layout() if any(part.kept for part in parts) else None

    def _find(self, kind: Kind, place: int | None, ids: list[Any], new: bool = False) -> DraftPart:
        """The part that an event is about. Some servers omit or repeat its place, and others change its id."""
        names = [name for id in ids if id for name in ((kind, place, id), (kind, None, id))]
        part = next((self._known[name] for name in names if name in self._known), None)
        if part is None:
            last = self._known.get((kind, place))
            part = last if last and not (last.done and names) else None
        if part is None or new:
            part = self.open(len(self.parts), kind)
        self._known.update(dict.fromkeys([*names, (kind, place), (kind, None)], part))
        return part

    def _read_output(self, output: list[Json]) -> None:
        """Fill in what the stream left out. Ids may have changed since, so items match by kind and order."""
        streamed = {kind: iter([part for part in self.parts.values() if part.kind == kind]) for kind in get_args(Kind)}
        ordered = []
        for item in output:
            kind = _kind(item)
            ordered.append(next(streamed[kind], None) or self.open(len(self.parts), kind))
            self._read_item(ordered[-1], item, done=True)
        if len(ordered) == len(self.parts):
            self.parts = dict(enumerate(ordered))

    def _read_item(self, part: DraftPart, item: Json, done: bool) -> None:
        kind = part.kind
        if part.done:
            return
        part.done = done
        if kind == "opaque":
            if done:
                part.kept = {name: value for name, value in item.items() if value is not None and name != "status"}
                self.grow(len(as_text(item)))
            return
        part.kept |= {name: item[name] for name in ("id", "phase", "namespace") if item.get(name)}
        if kind == "call":
            part.id, part.name = item.get("call_id") or part.id, item.get("name") or part.name
        if done and kind == "call":
            self._settle(part, as_text(item.get("arguments")))
        elif done:
            content = item.get("content") or []
            self.refused |= any(each.get("refusal") for each in content)
            said = (
                each.get("refusal") or (each.get("type") != "reasoning_text" and each.get("text")) for each in content
            )
            self._settle(part, "".join(filter(None, said)))

    def _settle(self, part: DraftPart, whole: str) -> None:
        """The closing copy is the authority, but only what the deltas lacked is news."""
        whole, streamed, part.half = mend(whole), part.text, ""
        if whole.startswith(streamed):
            self.add(part, whole[len(streamed) :])
        elif whole:
            self.grow(max(len(whole) - len(streamed), 0))
            part.pieces = [whole]


class OpenAIResponses(Adapter):
    """A model behind the Responses API: `"openai:ID"`."""

    provider = "openai"
    _sdk = OPENAI
    _path = "/responses"
    _messages_field = "input"
    _draft = _Draft
    _transcript = _Transcript
    _params = frozenset({
        "access_programs", "context_management", "image", "include", "max_output_tokens", "max_tokens",
        "max_tool_calls", "metadata", "moderation", "parallel_tool_calls", "prompt", "prompt_cache_key",
        "prompt_cache_options", "prompt_cache_retention", "reasoning", "safety_identifier", "service_tier",
        "storage_routing", "store", "temperature", "text", "tool_choice", "top_logprobs", "top_p", "truncation", "user",
    })  # fmt: skip

    async def _call(self, request: ModelRequest, listener: Listener | None, stream: bool) -> Reply:
        reply = await super()._call(request, listener, stream)
        limit = request.params.get("max_output_tokens", request.params.get("max_tokens"))
        # llama-server calls a reply completed even when the limit cut it off.
        if reply.finish_reason in ("stop", "tool_use") and limit and reply.usage.completion_tokens == limit:
            reply.finish_reason = "length"
        return reply

    def _fields(self, request: ModelRequest, params: Json, host: str, stream: bool) -> Json:
        params.setdefault("max_output_tokens", params.pop("max_tokens", None))
        # Models from before reasoning refuse to be asked for it.
        if not re.match(r"(ft:)?gpt-[34]", self.id):
            params["include"] = sorted({"reasoning.encrypted_content", *(params.get("include") or ())})
        if request.cache_key and host.endswith(("api.openai.com", ".openai.azure.com")):
            params.setdefault("prompt_cache_key", digest(request.cache_key))
        if request.output_schema:
            format = {"type": "json_schema", **openai_format(request.output_schema)}
            params["text"] = {**(params.get("text") or {}), "format": format}
        return {**params, "store": params.get("store") or False}

    @staticmethod
    def _tool(tool: ToolSchema) -> Json:
        described = {"name": tool.name, "description": tool.description, "parameters": openai_schema(tool.parameters)}
        # Left unsaid, strict is on, and the model must then fill in every optional argument.
        return {"type": "function", **described, "strict": False}
