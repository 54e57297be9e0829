"""What each adapter sends."""

import collections.abc
import gc
import json
import types
import typing
import weakref
from datetime import date
from typing import Any, Literal

import httpx2
import jsonschema
import openai
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel, Field, create_model

from bide.core.data import dump
from bide.core.errors import ConfigurationError
from bide.core.messages import File, Image, Reply, Text, ToolCall, ToolResult, UserMessage
from bide.providers import OpenAIChat, OpenAIResponses
from bide.providers.model import ModelRequest, ToolSchema
from tests.endpoint import APIS, Call, Endpoint, Raw, Says, sse, wire

REQUEST_TYPES = {
    "openai": ResponseCreateParamsStreaming,
    "openai-chat": CompletionCreateParamsStreaming,
    "anthropic": MessageCreateParamsStreaming,
}
TOOLS = [ToolSchema("weather", "Look outside.", '{"type":"object","properties":{"city":{"type":"string"}}}')]
HELLO = UserMessage(content="Hello")
every_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def server():
    with Endpoint(lambda request: "Fine") as endpoint:
        yield endpoint


async def ask(model, *messages, **settings):
    return await model.complete(ModelRequest(messages=messages or [HELLO], **settings))


def answered(reply, status="ok"):
    """The reply as it comes back from storage, then its results."""
    results = [
        ToolResult(call_id=c.id, name=c.name, content=f"#{i}", status=status) for i, c in enumerate(reply.tool_calls)
    ]
    return [Reply.model_validate_json(dump(reply)), *results]


def fits(value, kind):
    """Whether JSON fits an SDK's type exactly. Pydantic would let unknown keys pass, and checks iterables lazily."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
        keys_fit = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return keys_fit and all(fits(inner, hints[name]) for name, inner in value.items())
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict)
    if origin is not None and issubclass(origin, collections.abc.Iterable):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    return kind in (object, Any) or (
        isinstance(kind, type) and isinstance(value, (int, float) if kind is float else kind)
    )


class City(BaseModel):
    name: str = Field(max_length=40)


class Trip(BaseModel):
    class Stop(BaseModel):
        day: date
        note: str | None = None

    first: Stop = Field(description="Where it starts.")
    rest: list[Stop]


class Tally(BaseModel):
    counts: dict[str, int]


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    trees: list[Tree]


class Order(BaseModel):
    quantity: int = 1


class Crop(BaseModel):
    areas: dict[str, tuple[str, tuple[int, int]]]


def form(size, field):
    return create_model("Form", **{f"field{number}": field for number in range(size)})


@every_api
async def test_rich_conversation_fits_the_sdks_own_request_type(server, api):
    parts = [
        Text(text="Compare these."),
        Image(data=b"png", media_type="image/png"),
        Image(url="https://example.com/sky.png"),
        File(data=b"%PDF", media_type="application/pdf", filename="report.pdf"),
    ]
    server.script(
        Says("Checking.", [Call("weather", {"city": "Oslo"}), Call("weather")], reasoning="Two cities"), "Done"
    )
    model, question = server.model(api), UserMessage(content=parts)
    params = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 99, "stop_sequences": ["END"]}
    schema = json.dumps(Trip.model_json_schema())
    settings = {"instructions": "Be brief.", "tools": TOOLS, "params": params, "output_schema": schema}
    reply, first, second = answered(await ask(model, question, **settings))
    failed = second.model_copy(update={"status": "rejected"})
    await ask(model, question, reply, first, failed, HELLO, HELLO, **settings)

    body = server.requests[-1].body
    assert "Two cities" in json.dumps(body)
    assert "cG5n" in json.dumps(body)
    assert server.requests[-1].instructions == "Be brief."
    assert server.requests[-1].transcript[-4:] == [("tool", "#0"), ("tool", "#1"), ("user", "Hello"), ("user", "Hello")]
    if api == "openai-chat":
        # The one field that OpenAI does not know: it goes back only to a server that sent it.
        del body["messages"][2]["reasoning_content"]
    if api == "anthropic":
        assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user"]
        assert [block.get("is_error") for block in body["messages"][2]["content"][:2]] == [None, True]
    assert fits(body, REQUEST_TYPES[api])
    (body.get("input") or body["messages"])[-1]["surplus"] = 1
    assert not fits(body, REQUEST_TYPES[api])


@every_api
def test_every_field_of_the_vendors_request_is_a_param_unless_bide_owns_it(server, api):
    owned = {"model", "messages", "input", "instructions", "system", "tools", "stream", "stream_options"}
    state_at_the_provider = {"background", "background_options", "conversation", "previous_response_id"}
    others = {"n", "functions", "function_call", "user_profile_id", "workspace_id"}
    fields, model = REQUEST_TYPES[api].__annotations__.keys(), server.model(api)
    assert {name for name in fields if model.takes(name)} == fields - owned - state_at_the_provider - others


@pytest.mark.parametrize(
    ("api", "id", "expected"),
    [
        ("openai", "test", {"temperature": 0, "max_output_tokens": 9}),
        ("openai-chat", "test", {"temperature": 0, "max_tokens": 9, "stop": ["END"]}),
        ("openai-chat", "gpt-5.5", {"temperature": 0, "max_completion_tokens": 9, "stop": ["END"]}),
        ("anthropic", "test", {"max_tokens": 9, "stop_sequences": ["END"]}),
    ],
)
async def test_common_params_go_out_under_each_apis_name_or_not_at_all(server, api, id, expected):
    model = server.model(api, id)
    await ask(model, params={"temperature": 0, "max_tokens": 9, "stop_sequences": "END", "top_p": None})
    always = {"model", "stream", "stream_options", "messages", "input", "include", "store"}
    assert {name: value for name, value in server.requests[0].body.items() if name not in always} == expected


async def test_extra_body_adds_a_servers_own_field_and_removes_one_it_refuses(server):
    await ask(server.model(), params={"extra_body": {"top_k": 4, "stream_options": None}})
    assert server.requests[0].body.keys() == {"model", "stream", "top_k", "messages"}
    with pytest.raises(ConfigurationError, match="'messages'"):
        await ask(server.model(), params={"extra_body": {"messages": []}})


@every_api
async def test_reasoning_goes_back_only_to_the_setting_that_made_it(server, api):
    server.script(lambda request: Says(calls=[Call("weather")], reasoning="secret plan"))
    model = server.model(api)
    messages = [HELLO, *answered(await ask(model, tools=TOOLS))]

    async def carries_reasoning(model, endpoint=server, **settings):
        await ask(model, *messages, **{"tools": TOOLS, **settings})
        assert endpoint.requests[-1].results == ["#0"]
        return "secret plan" in json.dumps(endpoint.requests[-1].body)

    assert await carries_reasoning(model)
    assert await carries_reasoning(server.model(api, api_key="a-rotated-key", default_query={"key": "other"}))
    assert not await carries_reasoning(model, instructions="New")
    assert not await carries_reasoning(model, tools=[])
    assert not await carries_reasoning(model, output_schema=json.dumps(Tally.model_json_schema()))
    assert not await carries_reasoning(server.model(api, "other"))
    with Endpoint("Fine") as other:
        assert not await carries_reasoning(other.model(api), other)


@every_api
async def test_reply_stores_no_second_copy_of_its_text_or_arguments(server, api):
    server.script(*(Says("the text", [Call("weather", {"city": "Oslo"})], reasoning=r) for r in ("Hmm", None)))
    kept = str((await ask(server.model(api))).reasoning)
    assert "Hmm" in kept and "the text" not in kept and "Oslo" not in kept
    assert (await ask(server.model(api))).reasoning is None


async def test_interleaved_thinking_goes_back_block_for_block(server):
    content = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "text", "text": "First é"},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"b": None, "a": 1}},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "text", "text": "second"},
        {"type": "tool_use", "id": "toolu_2", "name": "weather", "input": {}},
    ]
    server.script(Raw(200, {"content": content, "stop_reason": "tool_use"}), "Fine", "Fine")
    model = server.model("anthropic")
    reply, *results = answered(await ask(model))
    await ask(model, HELLO, reply, *results)
    assert server.requests[-1].body["messages"][1]["content"] == content

    await ask(model, HELLO, reply.model_copy(update={"content": "Edited"}), *results)
    assert [block["type"] for block in server.requests[-1].body["messages"][1]["content"]] == [
        "text",
        "tool_use",
        "tool_use",
    ]


async def test_responses_reasoning_goes_back_only_before_the_item_that_followed_it(server):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    content = [{"type": "output_text", "text": "Hi", "annotations": []}]
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "phase": "commentary"}
    output = [
        {"type": "reasoning", "id": "rs_0", "summary": []},
        thought,
        {**said, "content": content},
        {**thought, "id": "rs_2"},
    ]
    server.script(Raw(200, {"output": output}), Says(reasoning="Cut off", finish="length"), "Fine")
    model = server.model("openai")
    await ask(model, HELLO, *answered(await ask(model)), HELLO, *answered(await ask(model)), HELLO)
    body = server.requests[-1].body
    assert [item for item in body["input"] if item.get("role") != "user"] == output[1:3]
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


async def test_chat_signatures_and_reasoning_details_go_back_whole(server):
    signature = {"google": {"thought_signature": "sealed"}}
    detail = {"type": "reasoning.text", "index": 0}
    deltas = [
        {"reasoning": "Let ", "reasoning_details": [{**detail, "text": "Let ", "signature": ""}]},
        {"reasoning": "me", "reasoning_details": [{**detail, "text": "me"}]},
        {
            "reasoning_details": [
                {**detail, "signature": "signed"},
                {"type": "reasoning.encrypted", "data": "x", "index": 0},
            ]
        },
        {"tool_calls": [{"id": "", "function": {"name": "weather", "arguments": "{}"}, "extra_content": signature}]},
    ]
    server.script(Raw(200, sse(*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]")), "Fine")
    model = server.model()
    await ask(model, HELLO, *answered(await ask(model)))
    message = server.requests[-1].body["messages"][1]
    assert message["tool_calls"][0]["extra_content"] == signature
    assert message["reasoning_details"] == [
        {**detail, "text": "Let me", "signature": "signed"},
        {"type": "reasoning.encrypted", "data": "x", "index": 0},
    ]


@every_api
async def test_conversation_from_any_provider_is_made_acceptable(server, api):
    odd = [
        ToolCall(id="functions.weather:0", name="made up.name", malformed='{"a": 1,, }'),
        ToolCall(id="x" * 200, name="weather", arguments={"city": "half \ud83d"}),
        ToolCall(id="call_1", name=""),
    ]
    turn = [Reply(tool_calls=odd), *(ToolResult(call_id=c.id, name=c.name, content=str(i)) for i, c in enumerate(odd))]
    messages = [
        UserMessage(content="\udc00"),
        Reply(),
        HELLO,
        Reply(content=" \n"),
        UserMessage(content=""),
        *turn,
        *turn,
    ]
    await ask(server.model(api), *messages)
    await ask(server.model(api), *messages, HELLO)

    earlier, later = ([call for kind, call, _ in each.entries if kind == "call"] for each in server.requests)
    assert earlier == later
    assert [call.name for call in later[:3]] == ["made_up_name", "weather", "unnamed"]
    assert all(len(call.id) <= 40 and (api == "openai-chat" or "." not in call.id) for call in later)
    assert [(id, text) for kind, text, id in server.requests[0].entries if kind == "tool"] == [
        (call.id, str(place % 3)) for place, call in enumerate(earlier)
    ]


async def test_mistral_gets_call_ids_of_nine_characters(server):
    await ask(server.model(id="mistral-large"), HELLO, *answered(Reply(tool_calls=[ToolCall(id="toolu_1", name="f")])))
    id = server.requests[0].body["messages"][2]["tool_call_id"]
    assert len(id) == 9 and id.isalnum()


@every_api
async def test_text_file_is_sent_as_text_and_an_image_file_as_an_image(server, api):
    table = File(data="\ufeffa,é".encode(), media_type="Text/CSV; charset=utf-8", filename="t.csv")
    drawing = Image(data=b"<svg/>", media_type="image/svg+xml", filename="d.svg")
    await ask(server.model(api), UserMessage(content=[table, drawing, File(url="data:image/jpg;base64,cG5n")]))
    sent = "\n".join(text for _, text in server.requests[0].transcript)
    assert sent.startswith("[file t.csv]\na,é\n[file d.svg]\n<svg/>\n[") and "image" in sent
    assert "image/jpeg" in json.dumps(server.requests[0].body)


@every_api
async def test_growing_edited_and_shortened_conversations_are_sent_as_given_and_not_kept(server, api):
    model = server.model(api)
    first, a, b, c = (UserMessage(content=text) for text in "1abc")
    for messages in ([first, a], [first, a], [first, a, b], [first, c, b], [first], [first, first]):
        await ask(model, *messages)
        assert server.requests[-1].transcript == [("user", message.content) for message in messages]
    watched = weakref.ref(first)
    del first, messages
    gc.collect()
    assert watched() is None
    assert not model._transcripts._by_first


async def test_anthropic_caches_by_default_and_not_when_told_so(server):
    model = server.model("anthropic")
    await ask(model, instructions="Be brief.", params={"cache_control": {"type": "ephemeral", "ttl": "1h"}})
    await ask(model, HELLO, Reply(content="Hi"), HELLO, instructions="Be brief.")
    await ask(model, instructions="Be brief.", params={"cache_control": None})
    longer, cached, plain = (request.body for request in server.requests)
    mark = {"cache_control": {"type": "ephemeral"}}
    assert cached["system"] == [{"type": "text", "text": "Be brief.", **mark}]
    assert [message["content"] for message in cached["messages"]] == [
        [{"type": "text", "text": "Hello"}],
        [{"type": "text", "text": "Hi"}],
        [{"type": "text", "text": "Hello", **mark}],
    ]
    assert "cache_control" not in cached
    assert json.dumps(longer).count('"ttl": "1h"') == 2
    assert "cache_control" not in json.dumps(plain)


@pytest.mark.parametrize("adapter", [OpenAIChat, OpenAIResponses])
async def test_only_openai_itself_gets_a_cache_key(server, adapter):
    bodies = []

    def in_memory(request):
        bodies.append(json.loads(request.content))
        return httpx2.Response(200, json=wire(adapter.provider, Says("Fine"))[2])

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(in_memory))
    official = adapter("test", openai.AsyncOpenAI(api_key="k", base_url="https://api.openai.com/v1", http_client=http))
    for model, key in (
        (official, "a" * 999),
        (official, "a" * 999),
        (official, "b"),
        (server.model(adapter.provider), "b"),
    ):
        await ask(model, cache_key=key)
    one, again, other = (body["prompt_cache_key"] for body in bodies)
    assert one == again != other and len(one) <= 64
    assert "prompt_cache_key" not in server.requests[0].body


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
async def test_openai_gets_items_on_every_array_though_a_tuple_has_none(server, api):
    schema = json.dumps(Crop.model_json_schema())
    odd = '{"type":"object","properties":{"a":{"type":"array"},"b":true,"c":{"properties":5,"anyOf":null}}}'
    tools = [ToolSchema("crop", "", schema), ToolSchema("odd", "", odd)]
    await ask(server.model(api), tools=tools, output_schema=schema)
    request = server.requests[0]
    output = request.body["text"]["format"] if api == "openai" else request.body["response_format"]["json_schema"]
    assert output["schema"] == request.tools["crop"]
    sent = json.dumps(output["schema"])
    assert sent.count('"items"') == sent.count('"array"') > 1
    assert request.tools["odd"]["properties"]["a"] == {"type": "array", "items": {}}
    validator = jsonschema.Draft202012Validator(output["schema"])
    assert [validator.is_valid({"areas": {"a": [name, [1, 2]]}}) for name in ("top", 3)] == [True, False]


@pytest.mark.parametrize(
    ("output", "strict"), [(Trip, True), (Forest, True), (Tally, False), (Order, False), (City, False)]
)
async def test_openai_output_is_strict_only_where_that_changes_no_answer(server, output, strict):
    await ask(
        server.model("openai"),
        output_schema=json.dumps(output.model_json_schema()),
        params={"text": {"verbosity": "low"}},
    )
    text = server.requests[0].body["text"]
    schema = text["format"]["schema"]
    assert (text["verbosity"], text["format"]["strict"]) == ("low", strict)
    if strict:
        for each in (schema, *schema["$defs"].values()):
            assert (each["required"], each["additionalProperties"]) == (list(each["properties"]), False)
    else:
        assert schema == output.model_json_schema()
    if output is Trip:
        jsonschema.validate({"first": {"day": "2030-01-01", "note": None}, "rest": []}, schema)
        assert "$ref" not in schema["properties"]["first"]


@pytest.mark.parametrize(
    ("output", "native"),
    [
        (Trip, True),
        (City, True),
        (Order, True),
        (Tally, False),
        (Forest, False),
        (form(16, str | None), True),
        (form(17, str | None), False),
        (form(24, (int, 0)), True),
        (form(25, (int, 0)), False),
    ],
)
async def test_anthropic_is_told_a_schema_that_it_cannot_enforce(server, output, native):
    await ask(server.model("anthropic"), output_schema=(schema := json.dumps(output.model_json_schema())))
    assert ("output_config" in server.requests[0].body) == native
    assert (schema in server.requests[0].instructions) != native
