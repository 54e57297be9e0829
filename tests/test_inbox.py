"""The inbox page, in Chromium."""

import json
from contextlib import asynccontextmanager
from decimal import Decimal
from enum import StrEnum
from typing import Literal

import pytest
from playwright.async_api import async_playwright, expect
from pydantic import BaseModel, Field

from bide import Agent, ToolContext, ToolInterrupt, tool
from bide.web import Access
from tests.endpoint import Says, calls
from tests.programs import chromium
from tests.test_web import backend, refund, refunds

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=chromium())).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert faults == []


@asynccontextmanager
async def inbox(page, engine, access=None, address=""):
    """Open the page, and yield an HTTP client of the same person."""
    async with backend(engine, authorize=lambda _: access or Access.admin("maria")) as person:
        await page.goto(f"{person('').url}/{address}")
        yield person("")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, name):
    return page.get_by_label(name, exact=True)


@pytest.fixture
def support(endpoint):
    endpoint.script(refunds)
    return Agent("support", model=endpoint.model(), tools=[refund])


async def test_a_run_started_over_http_is_approved_with_an_edit_after_a_restart(site, endpoint, page):
    endpoint.script(Says(["Let me ", "see."], calls=calls("refund", order="7").calls), Says(["All ", "done."]))
    worker = await site.spawn("tests.shop:support")
    async with inbox(page, await site.start()) as http:
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        run = await http.start("Please refund order 7", stream=True)
        before = await http.events(run, upto="interrupt")
        worker.kill()
        await site.spawn("tests.shop:support")

        await expect(page.get_by_role("heading", name="Refund order 7?")).to_be_visible()
        await expect(page.locator(".conversation")).to_contain_text("Please refund order 7")
        await button(page, "Edit arguments").click()
        await field(page, "order").fill("8")
        await button(page, "Approve with changes").click()

        await expect(page.get_by_role("status")).to_contain_text("You approved this.")
        after = await http.events(run, before[-1]["cursor"])
        await expect(page.locator(".conversation")).to_contain_text("All done.")
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    events = before + after
    assert site.notes == ["refund 8"]
    assert "".join(each.get("text", "") for each in events) == "Let me see.All done."
    steps = [each for each in events if each["type"] not in ("text", "message")]
    assert [each["type"] for each in steps] == ["tool_call", "interrupt", "answer", "tool_result", "end"]
    assert (steps[2]["by"], steps[2]["arguments"]) == ("maria", {"order": "8"})


async def test_markup_stays_text_and_values_stay_exact(site, endpoint, page):
    markup, ran = "<img src=x onerror=alert(1)>\"'</bdi>&amp;", []
    long, account = "line\r\n" * 2_000 + "the end", 2**64 + 1

    @tool(approval=lambda ctx, arguments: ToolInterrupt(markup, data={markup: [markup]}))
    def pay(account: int, to: str, memo: str, cents: int) -> str:
        ran.append((account, to, memo, cents))
        return markup

    endpoint.script(calls("pay", account=account, to=f"{markup}\u202egpj\x1b", memo=long, cents=1), markup)
    engine = await site.start(Agent("payer", model=endpoint.model(), tools=[pay]))
    await engine.run("payer", markup, id=f"a/b?#%{markup}", user_id=markup, labels={markup: markup})

    async with inbox(page, engine, Access.admin(markup)):
        for place in ("#me", "#list .reason", "#list .about", "article h2", ".tags", ".conversation", "footer"):
            await expect(page.locator(place)).to_contain_text(markup)
        for shown in (str(account), f"{markup}U+202EgpjU+001B", "the end"):
            await expect(page.locator(".box").first).to_contain_text(shown)
        await button(page, "Edit arguments").click()
        await field(page, "cents").fill(f" {account + 2} ")
        await button(page, "Approve with changes").click()
        await expect(page.locator(".conversation .tool")).to_contain_text(markup)
        assert await page.locator(".panes img").count() == 0

    assert ran == [(account, f"{markup}\u202egpj\x1b", long, account + 2)]


async def test_nothing_hides_in_a_value_and_an_edit_changes_only_what_was_typed(site, endpoint, page):
    ran = []

    @tool(approval=True)
    def send(to: str, memo: str, coins: Decimal) -> None:
        ran.append((memo, coins))

    to = "ann\ufe01\u3164\u034f\U000e0100 \u2764\ufe0f\ufe0f"
    endpoint.script(calls("send", to=to, memo="one\r\ntwo\r\n", coins="2"), "Sent.")
    engine = await site.start(Agent("payer", model=endpoint.model(), tools=[send]))
    run = engine.get((await engine.run("payer", "Pay")).run_id)

    async with inbox(page, engine):
        shown = await page.locator(".box .string").first.text_content()
        await button(page, "Edit arguments").click()
        await field(page, "memo").fill("one\nthree\n")
        await field(page, "coins").fill("1.123456789012345678")
        await button(page, "Approve with changes").click()
        await run.result()

    assert (shown, *ran[0]) == (
        "annU+FE01U+3164U+034FU+E0100 \u2764\ufe0fU+FE0F",
        "one\r\nthree\r\n",
        Decimal("1.123456789012345678"),
    )


class Speed(StrEnum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str
    floor: int | None = None
    forward: "Address | None" = None


class Delivery(BaseModel):
    speed: Speed
    to: Address
    insured: bool
    weights: list[float]
    extras: dict[str, int]
    boxes: int = Field(1, ge=1)
    wrap: Literal["paper", "none"] | None = None


async def test_a_question_is_answered_through_a_form_made_from_its_schema(site, endpoint, page):
    answers = []

    def ship(ctx: ToolContext) -> str:
        answers.append(ctx.ask("How shall it go?", answer_type=Delivery))
        return "shipped"

    endpoint.script(calls("ship"), "Shipped.")
    engine = await site.start(Agent("shipper", model=endpoint.model(), tools=[ship]))
    run = engine.get((await engine.run("shipper", "Ship it")).run_id)

    async with inbox(page, engine):
        await button(page, "Send answer").click()
        await expect(field(page, "speed")).to_be_focused()
        await field(page, "speed").select_option("fast")
        await field(page, "city").fill("Oslo")
        await field(page, "forward").check()
        await field(page, "city").last.fill("Bergen")
        await field(page, "floor").last.fill("03")
        await field(page, "insured").select_option("No")
        for weight in ("9", "1,5", ".5"):
            await button(page, "Add to weights").click()
            await page.keyboard.type(weight)
        await button(page, "Remove weights 1").click()
        await field(page, "extras").fill('{"tape": 2}')
        await field(page, "boxes").fill("0")
        await button(page, "Send answer").click()
        await expect(field(page, "weights 2")).to_be_focused()
        await field(page, "weights 2").fill("1.5")
        await button(page, "Send answer").click()
        await expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("boxes: 0 is less than the minimum")

        await button(page, "Use JSON").click()
        written = json.loads(await field(page, "Answer").input_value())
        await field(page, "Answer").fill(json.dumps(written | {"boxes": 2}))
        await button(page, "Use the form").click()
        await expect(field(page, "boxes")).to_have_value("2")
        await button(page, "Send answer").click()
        await expect(page.get_by_role("status")).to_contain_text("You answered this.")

    await run.result()
    to = Address(city="Oslo", forward=Address(city="Bergen", floor=3))
    assert answers == [Delivery(speed="fast", to=to, insured=False, weights=[1.5, 0.5], extras={"tape": 2}, boxes=2)]


async def test_typing_survives_updates_and_a_rival_answer_is_named(site, support, page):
    engine = await site.start(support)
    [first] = (await engine.run(support, "1")).interrupts
    async with inbox(page, engine):
        await button(page, "Reject…").click()
        await page.keyboard.type("Not ")
        await engine.run(support, "2")
        await expect(page.get_by_text("2 waiting")).to_be_visible()
        await page.keyboard.type("again")
        await page.get_by_role("link", name="Refund 2").click()
        await page.get_by_role("link", name="Refund 1").click()
        await expect(page.get_by_label("Why?")).to_have_value("Not again")

        await engine.get(first.run_id).resume(first.id, by="omar")

        await expect(page.get_by_role("status")).to_contain_text("Already approved by omar")
        await expect(page.get_by_label("Why?")).to_have_value("Not again")
        await expect(page.get_by_label("Why?")).to_be_disabled()
        await page.reload()
        await expect(page.get_by_role("status")).to_contain_text("Already approved by omar")
        await expect(page.get_by_role("heading", name="Refund 1")).to_be_visible()


async def test_a_request_is_rejected_by_keyboard_at_phone_width(site, support, page):
    engine = await site.start(support)
    run = engine.get((await engine.run(support, "250", labels={"long": "x" * 300})).run_id)
    await page.set_viewport_size({"width": 360, "height": 700})
    async with inbox(page, engine):
        await page.get_by_role("link", name="Refund 250").press("Enter")
        await expect(page.get_by_role("heading", name="Refund 250")).to_be_focused()
        assert await page.locator("main").evaluate("main => main.scrollWidth <= innerWidth")
        for key in ("Tab", "Tab", "Tab", "Enter", *"Paid", "Tab", "Enter"):
            await page.keyboard.press(key)

        await expect(page.get_by_role("status")).to_contain_text("You rejected this.")
        await expect(page.get_by_role("status")).to_be_focused()
    assert "Paid" in (await run.result()).content


async def test_a_tenant_filters_and_pages_through_only_their_own(site, support, page):
    engine = await site.start(support)
    theirs = await engine.run(support, "999", labels={"tenant": "b"})
    for amount in range(27):
        await engine.start(support, str(amount), labels={"tenant": "a", "odd": str(amount % 2)})
    link = f"#run={theirs.run_id}&interrupt={theirs.interrupts[0].id}"

    async with inbox(page, engine, Access("vi", labels={"tenant": "a"}), link) as http:
        await http.sees(27, limit=50)
        rows = page.locator("#list li")
        await expect(page.get_by_text("There is no such request.")).to_be_visible()
        await expect(page.get_by_text("25+ waiting")).to_be_visible()
        await button(page, "Older").click()
        await expect(page.get_by_text("Page 2")).to_be_visible()
        await expect(rows.last).to_contain_text("Refund 0")
        await button(page, "Filter").click()
        await page.get_by_label("Labels").fill(" odd = 1 ")
        await button(page, "Apply").click()
        await expect(rows).to_have_count(13)
        await page.reload()
        await expect(page.get_by_text("13 waiting, filtered")).to_be_visible()
        await rows.first.click()
        await expect(page.get_by_text("you may not answer it")).to_be_visible()
        assert await button(page, "Approve").count() == 0
