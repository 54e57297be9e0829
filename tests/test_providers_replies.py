"""How replies are read: streams, the quirks of compatible servers, and nonsense."""

import asyncio
import itertools
import json
import random
import threading

import httpx2
import pytest

from bide.core.data import dump
from bide.core.errors import ProviderError
from bide.core.messages import Reply, ToolResult, Usage, UserMessage
from bide.providers.model import ModelRequest
from tests.endpoint import APIS, Call, Endpoint, Raw, Says, sse, wire

HELLO = UserMessage(content="Hello")
STREAM = {"content-type": "text/event-stream"}
every_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def server():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def read(server):
    """Serve one reply. Gives what bide made of it, having checked that the listener heard the same text."""

    async def read(api, reply):
        server.script(Raw(200, sse(*reply), STREAM) if isinstance(reply, list) else reply)
        heard = []
        result = await server.model(api).complete(ModelRequest(messages=[HELLO]), lambda *piece: heard.append(piece))
        assert "".join(text for name, text in heard if name is None) == result.content
        return result

    return read


def chat(*deltas, finish=None):
    return [*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{"finish_reason": finish}]}, "[DONE]"]


def call(name=None, arguments=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


def made(reply):
    return [(each.name, each.arguments) for each in reply.tool_calls]


@every_api
@pytest.mark.parametrize("stream", [True, False])
async def test_reply_has_its_text_calls_usage_and_model(server, api, stream):
    server.script(Says(["ha", "ha"], [Call("a", ['{"x"', ": 1}"]), Call("b", "")], reasoning="Let me see"))
    reply = await server.model(api).generate([HELLO], stream=stream)
    assert (reply.content, reply.finish_reason, reply.model, reply.provider) == ("haha", "tool_use", "test", api)
    assert made(reply) == [("a", {"x": 1}), ("b", {})]
    assert reply.usage == Usage(prompt_tokens=10, completion_tokens=5, total_tokens=15)
    assert server.requests[0].body["stream"] is stream


@every_api
async def test_listener_hears_each_piece_while_the_reply_is_still_coming(server, api):
    gate, heard = threading.Event(), []
    server.script(Says(["ha", gate, "ha"], [Call("a", ["{", "}"])], reasoning="Hmm"))
    await server.model(api).complete(ModelRequest(messages=[HELLO]), lambda *piece: (heard.append(piece), gate.set()))
    assert heard == [(None, "ha"), (None, "ha"), ("a", "{"), ("a", "}")]


async def test_error_in_a_listener_is_not_blamed_on_the_provider(server):
    server.script("Hi")
    with pytest.raises(ZeroDivisionError):
        await server.model().complete(ModelRequest(messages=[HELLO]), lambda *piece: 1 / 0)


@every_api
@pytest.mark.parametrize("finish", ["length", "content_filter"])
async def test_finish_reason_outranks_calls(read, api, finish):
    assert (await read(api, Says("Hi", [Call("a")], finish=finish))).finish_reason == finish


@every_api
async def test_empty_reply_is_a_reply(read, api):
    reply = await read(api, Says())
    assert (reply.content, reply.tool_calls, reply.finish_reason) == ("", [], "stop")


@every_api
async def test_reply_is_read_by_its_form_whatever_was_asked_or_declared(read, api):
    head, tail, whole = wire(api, Says("Hi"))
    assert (await read(api, Raw(200, "\ufeff\n " + json.dumps(whole), STREAM))).content == "Hi"
    assert (await read(api, Raw(200, sse(*head, *tail).rstrip(), {"content-type": "application/json"}))).content == "Hi"


@every_api
async def test_arguments_that_are_no_json_object_are_marked_and_not_guessed(read, api):
    bad = ['{"a": 1,, }', "[1]", "null", '{"a": NaN}', '{"a": 1e999}', '{"a":' * 70 + "1" + "}" * 70, "[" * 50_000]
    reply = await read(api, Says(calls=[Call("a", text) for text in bad]))
    assert [(each.arguments, each.malformed[:1999]) for each in reply.tool_calls] == [({}, text[:1999]) for text in bad]
    assert len(reply.tool_calls[-1].malformed) == 2_000


@every_api
async def test_empty_and_repeated_call_ids_are_replaced(read, api):
    reply = await read(api, Says(calls=[Call("a", {"n": n}, id) for n, id in enumerate(["", "", "same", "same"])]))
    assert made(reply) == [("a", {"n": n}) for n in range(4)]
    assert len({each.id for each in reply.tool_calls} - {""}) == 4


@every_api
async def test_surrogates_are_joined_across_pieces_or_replaced(read, api):
    reply = await read(api, Says(["a\ud83d", "\ude00b\udc00c"], [Call("f", r'{"k\ud800": "\ud83d\ude00"}')]))
    assert (reply.content, made(reply)) == ("a😀b\ufffdc", [("f", {"k\ufffd": "😀"})])


@pytest.mark.parametrize(
    "deltas",
    [
        pytest.param([call("a", '{"n":', id="1"), call(None, "1}"), call("a", '{"n":2}', id="2")], id="no index"),
        pytest.param([call("a", f'{{"n":{n}}}', id=str(n), index=0) for n in (1, 2)], id="one index"),
        pytest.param([call("a", f'{{"n":{n}}}', id="") for n in (1, 2)], id="no index and no id"),
        pytest.param([call("a", {"n": n}, id=n, index=n) for n in (1, 2)], id="parsed arguments"),
        pytest.param(
            [
                call("a", '{"n":', index=0),
                call("a", '{"n":', index=1),
                call("a", "1}", index=0),
                call("a", "2}", index=1),
            ],
            id="interleaved, name repeated",
        ),
        pytest.param(
            [
                call("a", "{", id="x", index=0),
                call("", '"n":1}', id="y", index=0),
                call("a", '{"n":2}', id="z", index=1),
            ],
            id="a new id on each piece",
        ),
    ],
)
async def test_chat_calls_are_told_apart_however_a_server_numbers_them(read, deltas):
    reply = await read("openai-chat", chat(*deltas))
    assert (made(reply), reply.finish_reason) == ([("a", {"n": 1}), ("a", {"n": 2})], "tool_use")


async def test_chat_stream_may_hold_nulls_blanks_and_content_parts(read):
    thinking = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}]}
    blanks = {
        "content": [{"type": "text", "text": "Hi"}],
        "refusal": "",
        "function_call": {"name": "", "arguments": ""},
    }
    usage = {"prompt_tokens": 7, "completion_tokens": None, "prompt_tokens_details": {"cached_tokens": 4}}
    reply = await read(
        "openai-chat", [{"choices": None, "x_groq": {"usage": usage}}, "ping", *chat(None, thinking, blanks)]
    )
    assert (reply.content, reply.tool_calls, reply.finish_reason) == ("Hi", [], "stop")
    assert reply.usage == Usage(prompt_tokens=7, total_tokens=7, cached_tokens=4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("STOP", "stop"),
        ("tool_calls", "stop"),
        ("model_length", "length"),
        ("network_error", "error"),
        ("abort", "error"),
        ("insufficient_system_resource", "error"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "error"),
        ("content_filter: PROHIBITED_CONTENT", "content_filter"),
        ("new", "other"),
    ],
)
async def test_finish_reasons_share_one_vocabulary_and_end_a_chat_stream(read, given, expected):
    assert (await read("openai-chat", chat({"content": "Hi"}, finish=given)[:-1])).finish_reason == expected


async def test_refusal_is_the_text_of_a_filtered_reply(read):
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    events = [
        {"type": "response.refusal.delta", "delta": "No"},
        {"type": "response.completed", "response": {"output": [item]}},
    ]
    for reply in (await read("openai", events), await read("openai-chat", chat({"refusal": "No."}, finish="stop"))):
        assert (reply.content, reply.finish_reason) == ("No.", "content_filter")


@pytest.mark.parametrize(
    "quirk", ["no places", "one place", "changing ids", "no deltas", "no items", "empty ending", "ending only"]
)
async def test_responses_items_are_read_once_whatever_a_server_leaves_out(read, quirk):
    head, tail, _ = wire("openai", Says(["ha", "ha"], [Call("a", {"n": 1}), Call("a", {"n": 2})], reasoning="Hmm"))
    events = json.loads(json.dumps(head + tail))
    for number, event in enumerate(events):
        if quirk in ("no places", "one place"):
            event["output_index"] = 0 if quirk == "one place" else None
        if quirk == "changing ids":
            event["item_id"] = event.get("item", {})["id"] = f"id{number}"
    if quirk == "empty ending":
        events[-1]["response"]["output"] = []
    dropped = {"no deltas": "delta", "no items": "item", "ending only": "output_index"}.get(quirk)
    reply = await read("openai", [event for event in events if dropped not in event])
    assert (reply.content, made(reply)) == ("haha", [("a", {"n": 1}), ("a", {"n": 2})])
    assert reply.reasoning.data[0]["opaque"]["encrypted_content"] == "sealed"


async def test_responses_reply_that_used_every_token_is_cut_off_whatever_the_server_says(server):
    server.script(lambda request: Says("The capital", usage=(10, 2)))
    replies = [await server.model("openai").generate([HELLO], {"max_tokens": limit}) for limit in (2, 3)]
    assert [reply.finish_reason for reply in replies] == ["length", "stop"]


async def test_incomplete_response_is_cut_off_though_it_gives_no_reason(read):
    whole = wire("openai", Says(calls=[Call("a", "")], finish="length"))[2]
    assert (await read("openai", Raw(200, {**whole, "incomplete_details": None}))).finish_reason == "length"


async def test_anthropic_signature_that_comes_twice_is_kept_once(read):
    head, tail, _ = wire("anthropic", Says("Hi", reasoning="Hmm"))
    assert head[3]["delta"]["type"] == "signature_delta"
    reply = await read("anthropic", [*head[:4], *head[3:], *tail])
    assert reply.reasoning.data[0]["opaque"]["signature"] == "sealed"


async def test_anthropic_prompt_count_includes_the_cache(read):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300, "output_tokens": 1}
    later = {"type": "message_delta", "delta": {}, "usage": {"input_tokens": None, "output_tokens": 9}}
    reply = await read(
        "anthropic", [{"type": "message_start", "message": {"usage": usage}}, later, {"type": "message_stop"}]
    )
    assert reply.usage == Usage(
        prompt_tokens=321, completion_tokens=9, total_tokens=330, cached_tokens=20, cache_write_tokens=300
    )


@every_api
async def test_finished_reply_is_kept_though_the_server_never_hangs_up(server, api):
    head, tail, _ = wire(api, Says("Hi"))

    async def body():
        yield sse(*head, *tail)
        await asyncio.Event().wait()

    model = server.model(api, stall_timeout=0.5, http_client=in_memory(body))
    assert (await model.generate([HELLO], stream=True)).content == "Hi"


async def test_very_large_replies_arrive_whole(read):
    text = json.dumps({"blob": "x" * 250_000})
    pieces = [text[start : start + 10_000] for start in range(0, len(text), 10_000)]
    reply = await read("openai-chat", Says(calls=[Call("a", pieces)] * 250))
    assert [len(each.arguments["blob"]) for each in reply.tool_calls] == [250_000] * 250
    assert len((await read("openai", Says(["x" * 1_000] * 20_000))).content) == 20_000_000


@pytest.mark.parametrize(
    ("start", "piece"),
    [(b"", sse(chat({"content": "x" * 10**6})[0])), (b"data: {", b"x" * 10**6), (b"{", b"x" * 10**6)],
    ids=["endless text", "endless event", "endless body"],
)
async def test_reply_past_the_size_limit_is_refused_as_it_passes(server, start, piece):
    sent = 0

    async def body():
        nonlocal sent
        yield start
        while sent := sent + 1:
            yield piece

    with pytest.raises(ProviderError, match="100 MB") as caught:
        await server.model(http_client=in_memory(body)).generate([HELLO], stream=True)
    assert not caught.value.retryable and sent <= 101


def in_memory(body):
    """An HTTP client that delivers exactly these chunks, which a socket would merge."""
    return httpx2.AsyncClient(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=body(), headers=STREAM))
    )


def sample(api):
    calls = [Call("a", ['{"é":', '"\u2028"}'], "id1"), Call("b", {}, "id2")]
    return json.loads(json.dumps(wire(api, Says(["a\u2028", "😀\r\n", "data: x"], calls, reasoning="Let me see"))))


@every_api
async def test_any_split_of_the_bytes_and_any_line_ending_give_the_same_reply(server, api):
    chance, (head, tail, _) = random.Random(1), sample(api)
    texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, indent=0) for each in head + tail]
    stream = "\ufeff: hello\n\n" + "".join("data:" + text.replace("\n", "\ndata: ") + "\n\n" for text in texts)

    async def body():
        data, longest = stream.replace("\n", chance.choice(["\n", "\r\n", "\r"])).encode(), chance.choice([1, 5, 500])
        while data:
            yield data[: (cut := chance.randint(1, longest))]
            data = data[cut:]

    model = server.model(api, http_client=in_memory(body))
    replies = [await model.generate([HELLO], stream=True) for _ in range(30)]
    assert replies == replies[:1] * 30
    assert (replies[0].content, made(replies[0])) == ("a\u2028😀\r\ndata: x", [("a", {"é": "\u2028"}), ("b", {})])


@every_api
async def test_any_reply_in_any_pieces_is_put_together_as_it_was_meant(server, api):
    chance, data = random.Random(3), b""

    def text():
        return "".join(chance.choices(["a", "a", " ", "é", "😀", '"', "\\", "}", "{", "\n"], k=chance.randint(0, 8)))

    def pieces(whole):
        cuts = sorted(chance.choices(range(len(whole) + 1), k=chance.randint(0, 5)))
        return [whole[start:end] for start, end in itertools.pairwise([0, *cuts, len(whole)])]

    async def body():
        yield data

    model = server.model(api, http_client=in_memory(body))
    for _ in range(100):
        said, heard = text(), []
        meant = [(chance.choice("ab"), {text(): {"x": text()}}) for _ in range(chance.randint(0, 3))]
        calls = [Call(name, pieces(json.dumps(arguments))) for name, arguments in meant]
        head, tail, _ = wire(api, Says(pieces(said), calls, reasoning=text()))
        data = sse(*head, *tail)
        reply = await model.complete(ModelRequest(messages=[HELLO]), lambda *piece, to=heard: to.append(piece))
        assert (reply.content, made(reply)) == (said, meant)
        assert "".join(piece for _, piece in heard) == said + "".join(json.dumps(each) for _, each in meant)


JUNK = [
    None,
    True,
    -1,
    1.5,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud800",
    "error",
    [],
    [None],
    [[]],
    ["x"],
    {},
    {"type": "x"},
]


def spoil(value, chance, rate):
    if chance.random() < rate:
        return chance.choice(JUNK)
    if isinstance(value, dict):
        return {key: spoil(inner, chance, rate) for key, inner in value.items() if chance.random() > rate}
    if isinstance(value, list):
        kept = [spoil(inner, chance, rate) for inner in value if chance.random() > rate]
        if kept and chance.random() < rate * 10:
            kept.insert(chance.randrange(len(kept)), chance.choice(kept))
        return kept
    return value


@every_api
async def test_spoiled_response_gives_a_usable_reply_or_a_provider_error(server, api):
    chance, (head, tail, whole) = random.Random(2), sample(api)
    data, outcomes = b"", []

    async def body():
        yield data

    model = server.model(api, http_client=in_memory(body))
    for _ in range(600):
        events = spoil(head + tail, chance, 0.01)
        lines = [each if each == "[DONE]" else json.dumps(each) for each in events] if isinstance(events, list) else []
        data = sse(*lines)
        if chance.random() < 0.3:
            data = json.dumps(spoil(whole, chance, 0.04)).encode()
        if chance.random() < 0.1:
            data = data[: chance.randint(0, len(data))] + chance.randbytes(3)
        try:
            reply = Reply.model_validate_json(dump(await model.generate([HELLO], stream=True)))
        except ProviderError as error:
            assert error.__context__ is None and str(error).encode()
            outcomes.append("error")
            continue
        ids = [each.id for each in reply.tool_calls]
        assert all(ids) and len(set(ids)) == len(ids)
        data = json.dumps(whole).encode()
        await model.generate([HELLO, reply, *(ToolResult(call_id=id, name="a", content="ok") for id in ids), HELLO])
        outcomes.append("reply")
    assert min(outcomes.count("error"), outcomes.count("reply")) > 50
