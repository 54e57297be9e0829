"""A parked run as a person sees it in the Temporal UI. UI_SCREENSHOT=path.png keeps the picture for the docs."""

import json
import os
import re
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright, expect

from bide import Agent, ToolContext, tool
from bide.testing import ScriptedModel, calls
from tests.programs import chromium

MARKUP = '<b>a</b> **b** _c_ [d](http://127.0.0.1/) `e` f@example.com "g" -- &amp; \\*'


@tool
def refund(ctx: ToolContext, order: str, amount: int) -> str:
    """Refund an order."""
    ctx.ask(f"Refund {amount} euros on order {order}?")
    return "refunded"


@pytest.fixture
async def page():
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium())
        yield await browser.new_page(viewport={"width": 1400, "height": 860})
        await browser.close()


async def visit(page, server, site, run_id):
    execution = (await site.client.get_workflow_handle(run_id).describe()).run_id
    await page.goto(f"{server.ui_url}/namespaces/{site.namespace}/workflows/{quote(run_id)}/{execution}/timeline")


async def markdown_panes(page):
    """The summary and the current details."""
    await page.get_by_role("tab", name="User Metadata").click()
    await expect(page.locator("iframe")).to_have_count(2)
    return [page.locator("iframe").nth(index).content_frame.locator("main") for index in (0, 1)]


async def test_person_learns_from_the_page_who_wants_what_and_answers_there(site, bide_server, page):
    support = Agent("support", model=ScriptedModel(calls("refund", order="7", amount=250), "Done."), tools=[refund])
    async with site.engine(support) as engine:
        (interrupt,) = (await engine.run(support, "Refund order 7, 250 euros", id="refund-order-7")).interrupts
        await visit(page, bide_server, site, "refund-order-7")
        summary, details = await markdown_panes(page)
        await expect(summary).to_have_text("support")
        await expect(details).to_contain_text("Agent support wants refund(order='7', amount=250)")
        await expect(details).to_contain_text("It asks: Refund 250 euros on order 7?")
        await expect(details).to_contain_text(f'send resume or reject with {{"interrupt_id": "{interrupt.id}"}}')

    await visit(page, bide_server, site, "refund-order-7")  # With no worker.
    wait = page.get_by_text("support asks: Refund 250 euros on order 7? • signal resume or reject with")
    await expect(wait).to_be_visible()
    await expect(page.get_by_text("call_tool • refund")).to_be_visible()
    await expect(page.get_by_text("call_model • scripted:model")).to_be_visible()
    if path := os.environ.get("UI_SCREENSHOT"):
        await page.screenshot(path=path)
    signal_input = re.search(r"\{.*\}", await wait.text_content())[0]
    assert json.loads(signal_input) == {"interrupt_id": interrupt.id}

    await page.get_by_role("tab", name="Memo").click()
    await expect(page.get_by_text("refund(order='7', amount=250)")).to_be_in_viewport()
    await expect(page.get_by_text(f"bide resume refund-order-7 {interrupt.id}")).to_be_in_viewport()

    await page.get_by_role("button", name="More Actions").click()
    await page.get_by_role("menuitem", name="Send a Signal").click()
    dialog = page.get_by_role("dialog")
    await dialog.locator("#signal-name").fill("resume")
    await dialog.locator(".cm-content").fill(signal_input)
    await dialog.get_by_role("button", name="Submit").click()
    result = await (await site.start(support)).get("refund-order-7").result()
    assert [each.content for each in result.tool_results] == ["refunded"]


async def test_markup_stays_text(site, bide_server, page):
    name = "*a* <i>b</i> `c` d@example.com"
    model = ScriptedModel(calls("refund", order=f"{MARKUP}\x1b\u202e\n# h", amount=1))
    engine = await site.start(Agent(name, model=model, tools=[refund]))
    await visit(page, bide_server, site, (await engine.run(name, "Refund")).run_id)

    reason = f"Refund 1 euros on order {MARKUP} # h?"
    await expect(page.get_by_text(f"{name} asks: {reason} • signal")).to_be_attached()
    summary, details = await markdown_panes(page)
    await expect(summary).to_have_text(name)
    await expect(details).to_contain_text(f"Agent {name} wants refund(order='{MARKUP[:-2]}")
    await expect(details).to_contain_text(f"It asks: {reason}")
    for pane in (summary, details):
        await expect(pane.locator("a, b, i, em, img, h1")).to_have_count(0)
