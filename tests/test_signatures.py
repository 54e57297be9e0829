"""Functions as people write them become tools: what the model is shown, and what the function gets."""

from __future__ import annotations

import enum
import functools
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field, PlainSerializer
from typing_extensions import TypedDict

from bide import Agent, ConfigurationError, Image, ToolContext, tool
from tests.endpoint import Call, Says, calls

if TYPE_CHECKING:
    from fractions import Fraction


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Parcel:
    size: Size
    kilos: float = 1.0


class Address(TypedDict):
    city: str


class Part(BaseModel):
    name: str
    parts: list[Part] = []


def traced(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@pytest.fixture
def use(site, endpoint):
    async def use(tools, **arguments):
        """Call each tool once, and give what the model is told."""
        endpoint.script(Says(calls=[Call(name, each) for name, each in arguments.items()]), "Done.")
        engine = await site.start(Agent("clerk", model=endpoint.model(), tools=tools))
        await engine.run("clerk", "Go")
        return endpoint.requests[-1].results

    return use


async def test_arguments_arrive_as_the_types_that_were_asked_for(use, endpoint):
    got = []

    def ship(parcels: list[Parcel], to: Address, part: Part, on: date, fee: Decimal, by: Literal["air", "sea"] = "sea"):
        got.extend([parcels, to, part, on, fee, by])

    part = {"name": "bike", "parts": [{"name": "bell"}]}
    arguments = {"parcels": [{"size": "l"}], "to": {"city": "Oslo"}, "part": part, "on": "2027-03-01", "fee": "0.10"}
    assert await use([ship], ship=arguments) == ["null"]

    assert got == [[Parcel(Size.LARGE)], {"city": "Oslo"}, Part(**part), date(2027, 3, 1), Decimal("0.10"), "sea"]
    schema = endpoint.requests[0].tools["ship"]
    assert (schema["type"], schema["required"]) == ("object", ["parcels", "to", "part", "on", "fee"])
    assert schema["$defs"].keys() == {"Parcel", "Size", "Address", "Part"}


async def test_methods_partials_lambdas_callables_and_decorated_functions_all_run(use, endpoint):
    class Shop:
        def __init__(self, name):
            self.name = name

        def hours(self, day: str):
            return f"{self.name} {day}"

        @tool(name="stock", idempotent=True)
        async def count(self, ctx: ToolContext, item: str):
            return f"{self.name} {await ctx.once('item', lambda: item)}"

        @classmethod
        def kind(cls):
            return cls.__name__

        async def __call__(self, ctx: ToolContext, query: str):
            """Search the shop."""
            return await ctx.once("query", lambda: query)

    async def convert(token: sqlite3.Connection, ctx: ToolContext, amount: int, *, to: str):
        return await ctx.once("sum", lambda: f"{token} {amount} {to}")

    @traced
    async def greet(name: str, /, json: bool = False, _from: str = "me", *, model_config: int = 1):
        return f"{name} {json} {_from} {model_config}"

    north, south = Shop("north"), Shop("south")
    tools = {
        "hours": north.hours,
        "north": north.count,
        "south": south.count,
        "kind": Shop.kind,
        "search": north,
        "convert": functools.partial(convert, "t", to="NOK"),
        "greet": greet,
        "now": lambda: "noon",
    }
    assert await use(
        tools,
        hours={"day": "Monday"},
        north={"item": "tea"},
        south={"item": "jam"},
        kind={},
        search={"query": "mugs"},
        convert={"amount": 5},
        greet={"name": "Ada", "json": True, "model_config": 2},
        now={},
    ) == ["north Monday", "north tea", "south jam", "Shop", "mugs", "t 5 NOK", "Ada True me 2", "noon"]
    assert list(endpoint.requests[0].tools["convert"]["properties"]) == ["amount"]
    assert tool(north).description == "Search the shop."
    assert await north.count(ToolContext(), "tea") == "north tea"


@pytest.mark.parametrize(
    "wrap", [traced, functools.partial, lambda each: tool(each, timeout=5)], ids=["decorator", "partial", "tool"]
)
async def test_a_wrapped_tool_still_needs_its_approval(site, endpoint, wrap):
    @tool(name="pay", approval=True)
    async def transfer(ctx: ToolContext, amount: int):
        return await ctx.once("paid", lambda: amount)

    endpoint.script(calls("pay", amount=5), "Paid.")
    engine = await site.start(Agent("clerk", model=endpoint.model(), tools=[wrap(transfer)]))
    paused = await engine.run("clerk", "Pay")
    await engine.get(paused.run_id).resume(paused.interrupts[0].id)

    assert [each.content for each in (await engine.get(paused.run_id).result()).tool_results] == ["5"]


async def test_postponed_annotations_find_local_types_and_ignore_the_return_type(use):
    class Seat(BaseModel):
        row: int

    def book(seats: list[Seat]) -> Fraction:
        return seats[0].row

    assert await use([book], book={"seats": [{"row": 4}]}) == ["4"]


async def test_the_context_is_never_the_models_to_fill_in(use, endpoint):
    class Own(ToolContext): ...

    def who(a: ToolContext[dict], b: Annotated[ToolContext | None, "Ours"], c: Own):
        return a is b is c

    assert await use([who], who={}) == ["true"]
    assert endpoint.requests[0].tools["who"]["properties"] == {}


def test_a_sync_tool_that_keeps_a_value_can_be_called_in_a_unit_test():
    def quote(ctx: ToolContext):
        return ctx.once("price", lambda: 42)

    assert tool(quote)(ToolContext()) == 42


def broken(value):
    raise ValueError("postgres://app:canary@db")


async def test_of_an_exception_in_a_default_or_a_serializer_the_model_learns_only_the_type(use):
    def number(serial: int = Field(default_factory=lambda: broken(0))): ...
    def label(sku: Annotated[str, PlainSerializer(broken)]): ...

    for told in await use([number, label], number={}, label={"sku": "tea"}):
        assert "canary" not in told
        assert told.startswith("The tool did not run: checking the call raised")


async def test_an_image_goes_as_an_image_in_a_tuple_too_and_data_beside_it_as_json(use):
    chart = Image(url="https://example.com/chart.png")
    tools = {"pair": lambda: ("Sales", chart), "row": lambda: [{"up": True, "on": date(2027, 3, 1)}, chart]}
    pair, row = await use(tools, pair={}, row={})

    assert pair == "Sales\n[image https://example.com/chart.png]"
    assert row.startswith('{"up":true,"on":"2027-03-01"}')


async def test_fields_give_limits_descriptions_and_defaults(use, endpoint):
    def find(
        words: Annotated[str, "What to look for"],
        page: Annotated[int, Field(ge=1, description="From one")] = 1,
        limit: int = Field(10, le=50, description="At most"),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        near: str | None = None,
    ):
        return [words, page, limit, tags, near]

    results = await use(
        {"a": find, "b": find, "c": find},
        a={"words": "tea", "near": None},
        b={"words": "tea", "limit": 51},
        c={"word": "tea"},
    )

    assert results[0] == '["tea",1,10,[],null]'
    assert "limit: Input should be less than or equal to 50" in results[1]
    assert "words: Field required" in results[2]
    assert "word: Extra inputs" in results[2]
    shown = endpoint.requests[0].tools["a"]["properties"]
    assert shown["words"] == {"type": "string", "description": "What to look for"}
    assert shown["page"] == {"type": "integer", "minimum": 1, "default": 1, "description": "From one"}
    assert shown["limit"] == {"type": "integer", "maximum": 50, "default": 10, "description": "At most"}


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    order: Its number.",
        "Args:\n    order (str): Its number.",
        "Parameters\n----------\norder : str\n    Its number.",
        ":param order: Its number.\n:type order: str",
        ":param str order: Its number.",
        "@param order: Its number.",
    ],
)
def test_each_docstring_style_describes_the_parameters(section):
    def refund(order: str): ...

    refund.__doc__ = f"Refund an order.\n\nOnly in full.\n\n{section}"

    assert tool(refund).description == "Refund an order.\n\nOnly in full."
    assert tool(refund).parameters["properties"]["order"]["description"] == "Its number."


def test_the_model_sees_what_a_docstring_says_after_its_parameters():
    @tool
    def refund(order: str):
        """Refund an order.

        Args:
            order: Its number,
                as printed.
        Returns:
            The amount in cents.

        Never refund a gift card.
        """

    assert refund.description == "Refund an order.\n\nReturns:\n    The amount in cents.\n\nNever refund a gift card."


def untyped(order): ...
def untyped_context(ctx, order: str): ...
def anything(**options: str): ...
def connected(db: sqlite3.Connection): ...
def undefined(share: Fraction): ...
def lazy(orders: Iterable[str]): ...
def hidden(pool: object = sqlite3): ...
def nested(contexts: list[ToolContext]): ...
def pages(book: str):
    yield book


class Unbound:
    @tool
    def method(self, order: str): ...


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (untyped, "'order' of tool 'untyped' has no type.*Annotate it"),
        (untyped_context, "Write ctx: ToolContext"),
        (anything, r"'anything' takes \*\*options.*Name each"),
        (connected, "'connected' has no JSON Schema.*Connection.*deps"),
        (undefined, "'undefined' has no JSON Schema.*Fraction.*TYPE_CHECKING"),
        (lazy, "'lazy' has no JSON Schema.*write list"),
        (hidden, "default of parameter 'pool' of tool 'hidden' must be JSON"),
        (nested, "ToolContext inside another type"),
        (traced(pages), "'pages' is a generator"),
        (lambda order: order, "Write a def"),
        (lambda: 1, "'<lambda>'.*in a map"),
        (Unbound.method, "method with no instance"),
        (Part, "class Part is no tool.*output="),
        ("refund", "type str is no tool"),
        ([untyped], "type list is no tool"),
        (None, "type NoneType is no tool"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_remedy(given, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent("clerk", model="openai:test", tools=[given])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aproval": True}, "aproval=, which is none of approval"),
        ({"approval": "yes"}, "approval= must be"),
        ({"approval": lambda arguments: True}, r"function of \(ctx, arguments\)"),
        ({"idempotent": "no"}, "True or False"),
        ({"timeout": "5m"}, "timeout of tool 'ping' is '5m'"),
        ({"timeout": 0}, "above zero"),
        ({"on_unknown": "retry"}, '"report" or "ask"'),
        ({"task_queue": 5}, "queue's name"),
        ({"inline": True, "idempotent": False}, "may run twice"),
    ],
)
def test_a_mistaken_option_is_refused_where_it_is_written(options, message):
    def ping(): ...

    with pytest.raises(ConfigurationError, match=message):
        tool(**options)(ping)
