"""A scripted model server on loopback that speaks Responses, Chat Completions and Messages.

    with Endpoint(calls("refund", order="7"), "Refunded.") as endpoint:
        agent = Agent("support", model=endpoint.model("anthropic"), tools=[refund])
        ...
        assert endpoint.requests[-1].transcript == [
            ("user", "Refund order 7"), ("assistant", "refund(order='7')"), ("tool", "done")]

The script is a list of replies, one a request, or a single function (sync or async) from a `Request` to a reply.
`endpoint.script(...)` replaces it. A request past the end of the list gets a 400. A reply is one of:

    "Hello"                                       text
    calls("refund", order="7")                    one call
    Says(["Hel", gate, "lo"])                     chunks; a threading.Event among them holds the rest until it is set
    Says(calls=[Call("a", {}), Call("b", "{,")])  parallel calls; arguments given as text go out as they are
    Says("Hi", reasoning="Hmm", finish="length")  signed reasoning; "length" or "content_filter" in the API's own words
    Says("Half", then="cut")                      after the content: "cut" the connection, "eof" cleanly, or "stall",
                                                  which sends keep-alives until the client leaves (`request.left`)
    Raw(503, "busy", {"retry-after": "2"})        any status, body (text, bytes, JSON or a tuple of chunks), headers
    CONTEXT_FULL                                  a 400 for a prompt that is too long

A call without its result, a result without its call, a repeated call id, past arguments that are no JSON object and an
empty assistant message all get a 400, as from a real provider, and use up no reply. `endpoint.refusals` lists them.

`endpoint.model(api)` is a bide model for one of `APIS`. For a subprocess, pass `endpoint.env` and name the model
`"openai:test"`, `"openai-chat:test"` or `"anthropic:test"`. `await endpoint.received(n)` waits for the nth request.
"""

import asyncio
import inspect
import itertools
import json
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aiohttp import web

from bide.providers import AnthropicMessages, OpenAIChat, OpenAIResponses

APIS = ("openai", "openai-chat", "anthropic")
KEY = "made-up-key-0123456789"
_numbers = itertools.count(1)


@dataclass
class Call:
    name: str
    arguments: Any = field(default_factory=dict)
    """A dict, JSON text, or a list of chunks of JSON text and gates."""
    id: str | None = None


@dataclass
class Says:
    text: Any = ""
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    finish: str | None = None
    then: str | None = None
    usage: tuple[int, int] = (10, 5)


@dataclass
class Raw:
    status: int = 200
    body: Any = ""
    headers: dict[str, str] = field(default_factory=dict)


CONTEXT_FULL = Raw(400, {"error": {"code": "context_length_exceeded", "message": "prompt is too long"}})


def calls(name, /, **arguments):
    return Says(calls=[Call(name, arguments)])


@dataclass
class Request:
    api: str
    body: dict[str, Any]
    headers: Any
    url: str
    size: int
    port: int
    """The client's port, which is the same for requests on one connection."""
    time: float = field(default_factory=time.monotonic)
    left: threading.Event = field(default_factory=threading.Event)
    """Set if the client closed the connection before the reply ended."""

    @cached_property
    def entries(self):
        """The conversation in one form for all APIs: (kind, text or Call, call id)."""
        return list(_entries(self.body))

    @property
    def instructions(self):
        return "".join(text for kind, text, _ in self.entries if kind == "system")

    @property
    def tools(self):
        """Each tool's parameter schema, by name."""
        tools = [tool.get("function", tool) for tool in self.body.get("tools", [])]
        return {tool["name"]: tool.get("parameters", tool.get("input_schema")) for tool in tools}

    @property
    def results(self):
        return [text for kind, text, _ in self.entries if kind == "tool"]

    @property
    def transcript(self):
        """(role, text) pairs, without the instructions. Each call is a pair of its own."""
        return [
            ("assistant", f"{value.name}({', '.join(f'{k}={v!r}' for k, v in value.arguments.items())})")
            if kind == "call"
            else (kind, value)
            for kind, value, _ in self.entries
            if kind != "system"
        ]


class Endpoint:
    def __init__(self, *replies):
        self.requests: list[Request] = []
        self.refusals: list[str] = []
        self.script(*replies)

    def script(self, *replies):
        if len(replies) == 1 and isinstance(replies[0], list):
            replies = replies[0]
        self._script = itertools.repeat(replies[0]) if len(replies) == 1 and callable(replies[0]) else iter(replies)

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        assert ready.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    @property
    def env(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
        }

    def client(self, api="openai-chat", **options):
        """The SDK's own client, pointed here. It keeps no connection open, so it needs no closing."""
        import httpx2

        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        # Plain HTTP needs no certificates, and loading them is slow.
        options = {
            "api_key": KEY,
            "http_client": httpx2.AsyncClient(limits=limits, verify=False, timeout=None),
            **options,
        }
        if api == "anthropic":
            import anthropic

            return anthropic.AsyncAnthropic(**{"base_url": self.url, **options})
        import openai

        return openai.AsyncOpenAI(**{"base_url": f"{self.url}/v1", **options})

    def model(self, api="openai-chat", id="test", *, stall_timeout=60, **client_options):
        adapter = {"openai": OpenAIResponses, "openai-chat": OpenAIChat, "anthropic": AnthropicMessages}[api]
        return adapter(id, self.client(api, **client_options), stall_timeout=stall_timeout)

    async def received(self, count=1):
        async with asyncio.timeout(60):
            while len(self.requests) < count:
                await asyncio.sleep(0.005)
        return self.requests[count - 1]

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/{path:.*}", self._answer)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        ready.set()
        await self._stop.wait()
        await runner.cleanup()

    async def _answer(self, http):
        api = {"responses": "openai", "completions": "openai-chat"}.get(http.path.split("/")[-1], "anthropic")
        raw, port = await http.read(), http.transport.get_extra_info("peername")[1]
        request = Request(api, json.loads(raw), http.headers, str(http.rel_url), len(raw), port)
        self.requests.append(request)
        try:
            reply = await self._reply_to(request)
            return await (_send_raw(http, reply) if isinstance(reply, Raw) else _send(http, request, reply))
        except (asyncio.CancelledError, ConnectionError):
            request.left.set()
            raise asyncio.CancelledError from None

    async def _reply_to(self, request):
        problem = _problem(request)
        reply = None if problem else next(self._script, None)
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if reply is None:
            self.refusals.append(problem or "the script has no more replies")
            return Raw(400, {"error": {"type": "invalid_request_error", "message": self.refusals[-1]}})
        return Says(reply) if isinstance(reply, str) else reply


def _words(content):
    if isinstance(content, list):
        return "\n".join(part.get("text", f"[{part['type']}]") for part in content)
    return content or ""


def _past_call(name, arguments, id):
    return "call", Call(name, json.loads(arguments) if isinstance(arguments, str) else arguments, id), id


def _entries(body):
    if "system" in body:
        yield "system", _words(body["system"]), None
    for item in body.get("messages") or body.get("input") or []:
        role, content = item.get("role"), item.get("content")
        if item.get("type") == "function_call":
            yield _past_call(item["name"], item["arguments"], item["call_id"])
        elif item.get("type") == "function_call_output":
            yield "tool", item["output"], item["call_id"]
        elif role == "tool":
            yield "tool", _words(content), item["tool_call_id"]
        elif role and "max_tokens" in body and isinstance(content, list) and content:
            for block in content:
                if block["type"] == "tool_use":
                    yield _past_call(block["name"], block["input"], block["id"])
                elif block["type"] == "tool_result":
                    yield "tool", _words(block.get("content")), block["tool_use_id"]
                elif "thinking" not in block["type"]:
                    yield role, _words([block]), None
        elif role:
            if content or not item.get("tool_calls"):
                yield role, _words(content), None
            for call in item.get("tool_calls", []):
                yield _past_call(call["function"]["name"], call["function"]["arguments"], call["id"])


def _problem(request):
    try:
        entries = request.entries
    except ValueError:
        return "past arguments are not JSON"
    waiting, seen, answering = set(), set(), False
    for kind, value, id in entries:
        if kind == "tool":
            if id not in waiting:
                return f"result {id} has no call"
            waiting.remove(id)
        elif waiting and (answering or kind == "user"):
            break
        elif kind == "call":
            if not id or id in seen or not isinstance(value.arguments, dict):
                return f"call {id} has a repeated id, or arguments that are no object"
            waiting.add(id)
            seen.add(id)
        elif kind == "assistant" and not value:
            return "an assistant message is empty"
        answering = kind == "tool"
    items = request.body.get("input", [])
    for item, following in itertools.pairwise([*items, {}]):
        if item.get("type") == "reasoning" and "id" not in following:
            return f"reasoning {item['id']} lacks the item that followed it"
    return f"call {min(waiting)} has no result" if waiting else None


async def _opened(gate):
    while not gate.is_set():
        await asyncio.sleep(0.005)


async def _send_raw(http, raw):
    if isinstance(raw.body, dict | list):
        return web.json_response(raw.body, status=raw.status, headers=raw.headers)
    response = web.StreamResponse(status=raw.status, headers=raw.headers)
    await response.prepare(http)
    for chunk in raw.body if isinstance(raw.body, tuple) else [raw.body]:
        await response.write(chunk.encode() if isinstance(chunk, str) else chunk)
    return response


async def _send(http, request, says):
    head, tail, whole = wire(request.api, says, request.body.get("model", "test"))
    if not request.body.get("stream", False):
        for gate in head:
            if not isinstance(gate, dict):
                await _opened(gate)
        return web.json_response(whole)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(http)
    for is_event, group in itertools.groupby(head + ([] if says.then else tail), lambda e: isinstance(e, dict | str)):
        if is_event:
            await response.write(sse(*group))
        else:
            for gate in group:
                await _opened(gate)
    if says.then == "cut":
        http.transport.close()
    while says.then == "stall":
        await response.write(b": keep-alive\n\n" + sse(_IDLE[request.api]))
        await asyncio.sleep(0.02)
    return response


_IDLE = {
    "openai": {"type": "keepalive"},
    "openai-chat": {"choices": [{"index": 0, "delta": {"content": ""}}]},
    "anthropic": {"type": "ping"},
}


def sse(*events):
    """Events as the bytes of a stream. Text, such as "[DONE]", goes out as it is."""
    return "".join(
        f"data: {event}\n\n"
        if isinstance(event, str)
        else (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ).encode()


def wire(api, says, model="test"):
    """A reply as the events that carry its content, the events that end it, and one unstreamed body."""
    numbered = [
        Call(call.name, _chunks(call.arguments), f"call_{next(_numbers)}" if call.id is None else call.id)
        for call in says.calls
    ]
    build = {"openai": _responses, "openai-chat": _chat, "anthropic": _messages}[api]
    return build(says, _chunks(says.text), numbered, model)


def _chunks(value):
    return (
        value if isinstance(value, list) else [json.dumps(value)] if isinstance(value, dict) else [value] * bool(value)
    )


def _joined(chunks):
    return "".join(chunk for chunk in chunks if isinstance(chunk, str))


def _each(chunks, event):
    return [event(chunk) if isinstance(chunk, str) else chunk for chunk in chunks]


def _chat(says, text, calls, model):
    def chunk(delta, finish=None):
        return {"model": model, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    message = {"role": "assistant", "content": _joined(text) or None}
    head = [chunk({"role": "assistant"})]
    if says.reasoning:
        message["reasoning_content"] = says.reasoning
        head += [chunk({"reasoning_content": piece}) for piece in says.reasoning.partition(" ")]
    head += _each(text, lambda piece: chunk({"content": piece}))
    for index, call in enumerate(calls):
        opening = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
        head.append(chunk({"tool_calls": [{"index": index, **opening}]}))
        head += _each(
            call.arguments,
            lambda piece, i=index: chunk({"tool_calls": [{"index": i, "function": {"arguments": piece}}]}),
        )
        function = {"name": call.name, "arguments": _joined(call.arguments)}
        message.setdefault("tool_calls", []).append({**opening, "function": function})
    finish = says.finish or ("tool_calls" if calls else "stop")
    usage = {"prompt_tokens": says.usage[0], "completion_tokens": says.usage[1], "total_tokens": sum(says.usage)}
    whole = {"model": model, "choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    return head, [chunk({}, finish), {"choices": [], "usage": usage}, "[DONE]"], whole


def _responses(says, text, calls, model):
    head, output = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}], []

    def item(opening, delta, chunks, closing):
        opening["id"] = f"item_{next(_numbers)}"
        place = {"output_index": len(output)}
        output.append({**opening, **closing})
        head.append({"type": "response.output_item.added", **place, "item": opening})
        head.extend(_each(chunks, lambda piece: {"type": delta, **place, "item_id": opening["id"], "delta": piece}))
        head.append({"type": "response.output_item.done", **place, "item": output[-1]})

    if says.reasoning:
        closing = {"summary": [{"type": "summary_text", "text": says.reasoning}], "encrypted_content": "sealed"}
        item({"type": "reasoning", "summary": []}, "response.reasoning_summary_text.delta", [says.reasoning], closing)
    if text:
        closing = {"content": [{"type": "output_text", "text": _joined(text), "annotations": []}]}
        item({"type": "message", "role": "assistant", "content": []}, "response.output_text.delta", text, closing)
    for call in calls:
        opening = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        item(opening, "response.function_call_arguments.delta", call.arguments, {"arguments": _joined(call.arguments)})
    reason = {"length": "max_output_tokens", "stop": None, "tool_use": None}.get(says.finish, says.finish)
    whole = {
        "model": model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": {"input_tokens": says.usage[0], "output_tokens": says.usage[1], "total_tokens": sum(says.usage)},
    }
    return head, [{"type": f"response.{whole['status']}", "response": whole}], whole


def _messages(says, text, calls, model):
    message = {"type": "message", "role": "assistant", "model": model}
    head = [{"type": "message_start", "message": {**message, "content": [], "usage": {"input_tokens": says.usage[0]}}}]
    content = []

    def block(opening, deltas, closing):
        place = {"index": len(content)}
        content.append({**opening, **closing})
        head.append({"type": "content_block_start", **place, "content_block": opening})
        head.extend({"type": "content_block_delta", **place, "delta": d} if isinstance(d, dict) else d for d in deltas)
        head.append({"type": "content_block_stop", **place})

    if says.reasoning:
        deltas = [
            {"type": "thinking_delta", "thinking": says.reasoning},
            {"type": "signature_delta", "signature": "sealed"},
        ]
        block({"type": "thinking", "thinking": ""}, deltas, {"thinking": says.reasoning, "signature": "sealed"})
    if text:
        deltas = _each(text, lambda piece: {"type": "text_delta", "text": piece})
        block({"type": "text", "text": ""}, deltas, {"text": _joined(text)})
    for call in calls:
        try:
            arguments = json.loads(_joined(call.arguments) or "{}")
        except (ValueError, RecursionError):
            arguments = _joined(call.arguments)
        deltas = _each(call.arguments, lambda piece: {"type": "input_json_delta", "partial_json": piece})
        block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas, {"input": arguments})
    finish = says.finish or ("tool_use" if calls else "stop")
    reason = {"length": "max_tokens", "content_filter": "refusal", "stop": "end_turn"}.get(finish, finish)
    usage = {"input_tokens": says.usage[0], "output_tokens": says.usage[1]}
    closing = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": says.usage[1]}}
    return (
        head,
        [closing, {"type": "message_stop"}],
        {**message, "content": content, "stop_reason": reason, "usage": usage},
    )
