"""Typed answers: in each mode and on each API, a fitting instance or a named error, and never a wrong value."""

import json
import random
import uuid
from dataclasses import dataclass
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, TypeAdapter, field_validator

from bide import Agent, OutputParseError, OutputValidationError, tool
from bide.agents.prose import json_in
from tests.endpoint import APIS, Call, Says, calls

MODES = ("tool", "prompted", "native")


class Item(BaseModel):
    sku: str
    note: str | None


class Basket(BaseModel):
    items: list[Item]


@dataclass
class Point:
    x: int
    y: int


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Lenient(BaseModel):
    title: str = "none"


ITEM = {"sku": "tea", "note": None}
TYPES = {
    "model": (Basket, {"items": [ITEM]}),
    "dataclass": (Point, {"x": 1, "y": 2}),
    "recursive": (Tree, {"name": "oak", "children": [{"name": "twig", "children": []}]}),
    "list": (list[Item], {"value": [ITEM]}),
    "trees": (list[Tree], {"value": [{"name": "oak", "children": []}]}),
    "union": (Item | Point, {"value": {"x": 1, "y": 2}}),
    "optional": (Item | None, {"value": None}),
    "literal": (Literal["spam", "ham"], {"value": "ham"}),
    "map": (dict[str, int], {"value": {"value": 0}}),
}


def answer(mode, value, **options):
    text = value if isinstance(value, str) else json.dumps(value)
    return Says(calls=[Call("final_answer", text)], **options) if mode == "tool" else Says(text, **options)


def schema_sent(request):
    body = request.body
    native = (body.get("text") or body.get("output_config") or {}).get("format") or body.get("response_format")
    if native:
        return native.get("json_schema", native)["schema"]
    return request.tools.get("final_answer") or json.loads(request.instructions[request.instructions.index("{") :])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("api", APIS)
async def test_each_kind_of_type_comes_back_as_an_instance(site, endpoint, api, mode):
    model = endpoint.model(api)
    agents = [
        Agent(name, model=model, instructions="Be exact.", output=kind, output_mode=mode)
        for name, (kind, _) in TYPES.items()
    ]
    engine = await site.start(*agents)
    for name, (kind, written) in TYPES.items():
        endpoint.script(answer(mode, written))
        result = await engine.run(name, "Go")

        plain = written.get("value", written)
        assert result.output == TypeAdapter(kind).validate_python(plain)
        assert result.iterations == 1
        request = endpoint.requests[-1]
        assert request.instructions.startswith("Be exact.")
        assert "tool_choice" not in request.body
        schema = schema_sent(request)
        assert schema["type"] == "object"
        Draft202012Validator(schema).validate(written)
    assert (await engine.get(result.run_id).result()).output == plain


@pytest.mark.parametrize("api", APIS)
async def test_the_same_types_reach_a_tool_as_instances(site, endpoint, api):
    got = []

    def pack(basket: Basket, items: list[Item], tree: Tree):
        got.extend([basket, items, tree])

    arguments = {"basket": {"items": [ITEM]}, "items": [ITEM], "tree": TYPES["recursive"][1]}
    endpoint.script(calls("pack", **arguments), "Packed.")
    engine = await site.start(Agent("a", model=endpoint.model(api), tools=[pack]))
    await engine.run("a", "Go")

    assert got == [Basket(items=[Item(**ITEM)]), [Item(**ITEM)], Tree(name="oak", children=[Tree(name="twig")])]
    schema = endpoint.requests[0].tools["pack"]
    assert schema["type"] == "object"
    Draft202012Validator(schema).validate(arguments)
    hollow = {"basket": {"items": [{"note": None}]}, "items": [{"sku": "tea"}], "tree": {"name": "", "children": [{}]}}
    lacking = [error.message.split()[0] for error in Draft202012Validator(schema).iter_errors(hollow)]
    assert lacking == ["'sku'", "'note'", "'name'"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("api", APIS)
async def test_a_bad_reply_is_corrected_and_then_named(site, endpoint, api, mode):
    good = {"x": 1, "y": 2}
    bad = [
        (answer(mode, '{"x": 7,, }'), OutputParseError, '{"x": 7,, }'),
        (Says(""), OutputParseError, ""),
        (answer(mode, {"x": 7, "y": 7}, finish="length"), OutputParseError, "7"),
        (Says("I will not.", finish="content_filter"), OutputParseError, "I will not."),
        (answer(mode, {"x": "seven", "y": 7}), OutputValidationError, "seven"),
    ]
    options = {"model": endpoint.model(api), "output": Point, "output_mode": mode}
    engine = await site.start(
        Agent("patient", output_retries=5, **options), Agent("hasty", output_retries=0, **options)
    )

    endpoint.script(*(reply for reply, _, _ in bad), answer(mode, good))
    result = await engine.run("patient", "Go")
    assert (result.output, result.iterations) == (Point(1, 2), 6)
    assert "x: Input should be a valid integer" in endpoint.requests[-1].transcript[-1][1]

    for reply, kind, written in bad:
        endpoint.script(reply)
        with pytest.raises(kind, match="hasty") as raised:
            await engine.run("hasty", "Go", session="s")
        assert written in raised.value.reply
    assert len(await engine.session("s").prompts()) == len(bad)
    assert endpoint.refusals == []


@pytest.mark.parametrize(("mode", "tries"), [("tool", 3), ("prompted", 1), ("native", 3)])
async def test_default_corrections_run_out_and_a_retry_goes_on(site, endpoint, mode, tries):
    endpoint.script(lambda _: "Well. " * 1000)
    engine = await site.start(Agent("a", model=endpoint.model(), output=Point, output_mode=mode))
    run = await engine.start("a", "Go")
    with pytest.raises(OutputParseError) as raised:
        await run.result()
    assert (len(endpoint.requests), len(raised.value.reply)) == (tries, 2000)
    assert raised.value.messages[-1].content == "Well. " * 1000

    endpoint.script(answer(mode, {"x": 1, "y": 2}))
    await run.retry()
    assert (await run.result()).output == Point(1, 2)


async def test_a_lenient_type_does_not_make_an_answer_of_just_anything(site, endpoint):
    def echo(request):
        return json.dumps(schema_sent(request))

    cases = [
        (Lenient, "prompted", '{"error": "I cannot do that"}'),
        (Lenient, "prompted", echo),
        (Lenient, "prompted", "An empty {} would be misleading."),
        (list[int], "prompted", "Nobody knows [1]."),
        (dict[str, Any], "tool", calls("final_answer")),
        (dict[str, Any], "tool", calls("final_answer", value={"a": 1}, note="x")),
        (Point, "prompted", '{"x": 1, "y": 2} or {"x": 3, "y": 4}'),
        (Point, "tool", Says(calls=[Call("final_answer", {"x": 1, "y": 2}), Call("final_answer", {"x": 3, "y": 4})])),
        (Point, "tool", '{"x": 1, "y": 2}'),
    ]
    agents = [
        Agent(f"a{place}", model=endpoint.model(), output=kind, output_mode=mode, output_retries=0)
        for place, (kind, mode, _) in enumerate(cases)
    ]
    engine = await site.start(*agents)
    for agent, (_, _, reply) in zip(agents, cases, strict=True):
        endpoint.script([reply])
        with pytest.raises((OutputParseError, OutputValidationError)):
            await engine.run(agent, "Go")


async def test_validators_apply_once_and_made_up_defaults_stay(site, endpoint):
    class Quote(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        cents: int = Field(alias="euros")

        @field_validator("cents")
        @classmethod
        def convert(cls, euros):
            return euros * 100

    endpoint.script(calls("final_answer", euros=3))
    engine = await site.start(Agent("a", model=endpoint.model(), output=Quote))
    result = await engine.run("a", "Go")
    client = await site.start()

    assert result.output.cents == 300
    assert (await client.get(result.run_id, output=Quote).result()).output == result.output
    with pytest.raises(OutputValidationError, match="x: Field required"):
        await client.get(result.run_id, output=Point).result()


@pytest.mark.parametrize("approval", [False, True])
@pytest.mark.parametrize("order", [1, -1])
async def test_a_call_beside_the_final_answer_is_never_dropped(site, endpoint, order, approval):
    sent = []
    send_sms = tool(lambda: sent.append("sms"), name="send_sms", approval=approval)
    both = [Call("final_answer", {"x": 1, "y": 2}), Call("send_sms")][::order]
    endpoint.script(Says(calls=both))
    engine = await site.start(Agent("a", model=endpoint.model(), tools=[send_sms], output=Point))
    run = await engine.start("a", "Go")
    if approval:
        paused = await run.wait()
        assert (paused.output, sent) == (None, [])
        await run.resume(paused.interrupts[0].id)
    result = await run.result()

    assert (result.output, sent, len(endpoint.requests)) == (Point(1, 2), ["sms"], 1)
    assert [(each.name, each.status) for each in result.tool_results] == [(call.name, "ok") for call in both]


@pytest.mark.parametrize("api", APIS)
async def test_calls_with_broken_arguments_never_run_and_the_model_can_try_again(site, endpoint, api):
    ran = []

    def add(a: int = 0):
        ran.append(a)

    endpoint.script(Says(calls=[Call("add", '{"a": 1,, }'), Call("add", "[1]"), Call("sub")]), calls("add", a=2), "2")
    engine = await site.start(Agent("a", model=endpoint.model(api), tools=[add]))
    result = await engine.run("a", "Go")

    assert ran == [2]
    assert [each.status for each in result.tool_results] == ["error", "error", "error", "ok"]
    assert endpoint.requests[1].results[2] == "There is no tool 'sub'. The tools are: add."


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('\ufeff {"a": 1}\r\n', [{"a": 1}]),
        ('Here:\r\n```JSON\r\n{"a": 1}\r\n```\r\nEnjoy [the docs](x) :]', [{"a": 1}]),
        ('```json\n"ham"\n```', ["ham"]),
        ("None:\n```\n[]\n```", [[]]),
        ('For {name}, see [1]: {"a": "}"}. It\'s "fine".', [{"a": "}"}]),
        ('It is {"a": "```json [1, 2] ```"}', [{"a": "```json [1, 2] ```"}]),
        ('<think>Maybe {"a": 0}</think>{"a": 1}', [{"a": 1}]),
        ('Maybe {"a": 0}</think>{"a": 1}', [{"a": 1}]),
        ('In the form {"a": ...}:\n```json\n{"a": 1}\n```', [{"a": 1}]),
        ('<think>Maybe {"a": 0}', []),
        ('{b: {"a": 1}}', []),
        ("{'b': '}', \"c\": {\"a\": 1}}", []),
        ('"b": {"a": 1}}', []),
        ('Like {"a": 0}, mine is {"a": 1,,}.', []),
        ('```json\n{"a": 0}\n```\nNo:\n```json\n{"a": 1,,}\n```', []),
        ('{"b": "\n```json\n{"a": 1}\n```\n"}', []),
        ('{"a": NaN}', []),
    ],
)
def test_json_is_found_among_prose_unless_in_doubt(text, found):
    assert json_in(text) == found


def random_json(rng, depth=3):
    if depth == 0 or (depth < 3 and rng.random() < 0.3):
        return rng.choice([1, -2.5, None, True, "tea", "}", "]", "[", "{", 'a "b', "\\", "[1, 2]", "```\n[3, 4]\n```"])
    members = [random_json(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    return members if rng.random() < 0.4 else dict(zip("abc", members, strict=False))


def test_a_damaged_value_never_yields_one_of_its_parts():
    rng, broken = random.Random(7), 0
    for _ in range(5_000):
        value = random_json(rng)
        text = json.dumps(value, indent=rng.choice([None, 1]))
        frame = rng.choice(["@", "Here it is: @ Anything else?", "Sure.\n```json\n@\n```\nDone."])
        assert json_in(frame.replace("@", text)) == [value]

        at, mark = rng.randrange(1, len(text) - 1), rng.choice('{}[]",:\\\n')
        head, tail = text[:at], text[at:]
        damaged = rng.choice([head, text[1:], head + tail[1:], head + mark + tail, head + mark + tail[1:]])
        try:
            json.loads(damaged)
        except ValueError:
            broken += 1
            assert json_in(frame.replace("@", damaged)) == [], damaged
    assert broken > 3_000


@pytest.mark.parametrize("piece", ["{", "[", "]", '{"', '["\\', "```", "```\n ", " ", "[x] ", '{"a":', "<think>"])
def test_a_long_degenerate_reply_is_read_in_one_pass(piece):
    # A second pass from each piece would take some 10**10 steps, and so outlast the suite's timeout.
    assert json_in(f"So {piece * 100_000}.") == []
