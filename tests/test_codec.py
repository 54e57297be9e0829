"""With a codec, whoever can read Temporal or the store learns nothing that was said."""

import asyncio
import base64
import os
import re
import sys
import threading

import pytest
import sqlalchemy as sa
from aiohttp import test_utils
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from bide import Agent, ConfigurationError, Engine, ProviderError, ToolContext, ToolError, tool
from bide.codec import AESGCMCodec
from tests.endpoint import Call, Raw, Says, calls
from tests.site import ROOT, asked, listed, until
from tests.test_plain_temporal import temporal

OLD, NEW, STRANGER = (bytes([n]) * 32 for n in (251, 2, 3))
HELLO = Payload(metadata={"encoding": b"json/plain"}, data=b'"hello"')


@tool(approval=True)
async def pay(amount: int) -> str:
    return f"paid {amount}"


@pytest.fixture
def teller(endpoint):
    endpoint.script(lambda request: request.results[-1] if request.results else calls("pay", amount=5))
    return Agent("teller", model=endpoint.model(), tools=[pay])


def tables(url):
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    found = sa.MetaData()
    with engine.connect() as connection:
        found.reflect(connection)
        cells = [cell for table in found.tables.values() for row in connection.execute(table.select()) for cell in row]
    engine.dispose()
    return b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells)


@pytest.mark.parametrize(("database", "encrypted"), [("sqlite", True), ("postgresql", True), ("sqlite", False)])
async def test_nothing_that_was_said_is_readable_in_temporal_or_the_store(site, endpoint, request, database, encrypted):
    class Verdict(BaseModel):
        text: str

    async def look(ctx: ToolContext, query: str) -> str:
        answer = ctx.ask("canary-reason", data={"a": "canary-data"}, answer_type=str)
        return f"{answer} " + "canary-large " * 10_000

    async def stumble() -> str:
        raise ToolError("canary-tool-error")

    store = request.getfixturevalue("postgres").database() if database == "postgresql" else site.store
    aide = Agent("aide", model=endpoint.model())
    agent = Agent(
        "clerk",
        model=endpoint.model(),
        instructions="canary-instructions",
        tools=[look, stumble, pay, aide],
        output=Verdict,
    )
    engine = await site.start(agent, store=store, codec=AESGCMCodec(OLD) if encrypted else None)
    gate, seen = threading.Event(), []
    first = [Call("look", {"query": "canary-argument"}), Call("stumble"), Call("pay", {"amount": 1})]
    endpoint.script(
        Says(["canary-streamed", gate, "."], calls=first),
        calls("aide", message="canary-task"),
        "canary-report",
        calls("final_answer", text="canary-output"),
        Raw(400, {"error": {"message": "canary-provider-error"}}),
    )
    run = await engine.start(agent, "canary-message", session="s", context={"a": "canary-context"}, stream=True)

    async def described():
        seen.append((await site.client.get_workflow_handle(run.id).describe()).raw_description)
        return [each for each in seen[-1].pending_activities if each.heartbeat_details.payloads]

    await until(described)
    gate.set()
    interrupts = {each.tool: each for each in await asked(run, 2)}
    await described()
    await run.send("canary-sent")
    await run.reject(interrupts["pay"].id, "canary-rejection", by="canary-approver")
    await run.resume(interrupts["look"].id, "canary-answer")
    assert (await run.result()).output == Verdict(text="canary-output")
    with pytest.raises(ProviderError, match="canary-provider-error"):
        await engine.run(agent, "canary-second-turn", session="s")
    assert "canary-message" in repr((await engine.session("s").prompts())[0].content)

    async def all_listed():
        found = await listed(site.client.list_workflows("WorkflowType = 'AgentRun'"))
        return len(found) == 3 and found

    seen += [each.raw_info for each in await until(all_listed)]
    seen += [event for history in await site.histories() for event in history.events]
    stored = tables(store)
    readable = b"".join(each.SerializeToString() for each in seen) + stored
    kinds = "instructions message context streamed argument reason data answer large tool-error sent rejection approver"
    kinds = [*kinds.split(), "task", "report", "output", "second-turn", "provider-error"]
    assert [kind for kind in kinds if f"canary-{kind}".encode() in readable] == ([] if encrypted else kinds)
    assert len(stored) > 100_000


@pytest.mark.parametrize("before", [AESGCMCodec({"old": OLD}), None], ids=["old key", "no codec"])
async def test_a_parked_run_and_its_session_go_on_under_a_new_key(site, teller, before):
    async with site.engine(teller, codec=before) as engine:
        parked = await engine.run(teller, "Pay " + "now " * 20_000, session="s")
    codec = AESGCMCodec({"old": OLD, "new": NEW}, current="new")
    engine = await site.start(teller, codec=codec)
    await engine.get(parked.run_id).resume(parked.interrupts[0].id)
    assert (await engine.get(parked.run_id).result()).content == "paid 5"
    assert len((await engine.run(teller, "Again", session="s")).messages) == 6
    await site.replay(codec=codec)

    fresh = await engine.run(teller, "Pay")
    reader = await site.start(codec=AESGCMCodec({"new": NEW}))
    assert (await reader.get(fresh.run_id).state()).interrupts == fresh.interrupts


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (None, "encrypted.*codec="),
        (AESGCMCodec({"new": NEW}), "key 'old', which this codec lacks.*has 'new'"),
        (AESGCMCodec({"old": NEW}), "key 'old', which is not the key that this codec has"),
    ],
)
async def test_a_client_without_the_key_is_told_so(site, endpoint, teller, codec, message):
    engine = await site.start(teller, codec=AESGCMCodec({"old": OLD}))
    parked = await engine.run(teller, "Pay", id="parked", session="s")
    endpoint.script("Hello", Raw(400))
    await engine.run(teller, "Hi", id="completed")
    with pytest.raises(ProviderError):
        await engine.run(teller, "Hi", id="failed")
    await until(lambda: listed(engine.pending()))
    client = await site.start(codec=codec)
    for read in (
        client.get("parked").state,
        client.get("parked").wait,
        client.get("completed").result,
        client.get("failed").result,
        client.session("s").prompts,
        lambda: client.get("parked").resume(parked.interrupts[0].id),
        lambda: listed(client.get("completed").events()),
        lambda: listed(client.pending()),
        lambda: client.start("teller", "Hi", id="completed"),
    ):
        with pytest.raises(ConfigurationError, match=message):
            await read()


@pytest.mark.parametrize("codec", [None, AESGCMCodec(OLD)], ids=["no codec", "another key"])
async def test_a_start_that_the_worker_cannot_decrypt_fails_the_run(site, teller, codec):
    await site.start(teller, codec=codec)
    stranger = await site.start(codec=AESGCMCodec(STRANGER))
    with pytest.raises(ConfigurationError, match="encrypted"):
        await asyncio.wait_for(stranger.run("teller", "Pay"), 20)


async def test_signals_that_cannot_be_decrypted_are_ignored_and_plain_ones_count(site, teller):
    codec = AESGCMCodec(OLD)
    engine = await site.start(teller, codec=codec)
    parked = await engine.run(teller, "Pay")
    answer = {"interrupt_id": parked.interrupts[0].id}
    converter = DataConverter(payload_codec=AESGCMCodec(STRANGER))
    stranger = Client(**{**site.client.config(), "data_converter": converter})
    await stranger.get_workflow_handle(parked.run_id).signal("reject", answer)
    handle = site.client.get_workflow_handle(parked.run_id)
    [whole] = await DataConverter(payload_codec=codec).encode([answer])
    for damaged in (whole.data[:-1], b""):
        await handle.signal("reject", RawValue(Payload(metadata=whole.metadata, data=damaged)))
    assert (await engine.get(parked.run_id).state()).status == "interrupted"
    await handle.signal("resume", answer)
    assert (await asyncio.wait_for(engine.get(parked.run_id).result(), 20)).content == "paid 5"
    # What was ignored stays so, even for a worker that could read it.
    await site.replay(codec=AESGCMCodec({"old": OLD, "other": STRANGER}, current="old"))


async def test_an_answer_that_the_workers_cannot_read_leaves_the_interrupt_pending(site, teller, caplog):
    engine = await site.start(teller)
    parked = await engine.run(teller, "Pay")
    early = await site.start(codec=AESGCMCodec(NEW))
    await early.get(parked.run_id).resume(parked.interrupts[0].id)

    assert await until(lambda: listed(early.pending())) == parked.interrupts
    assert "Ignored a signal" in caplog.text
    await engine.get(parked.run_id).resume(parked.interrupts[0].id)
    assert (await early.get(parked.run_id).result()).content == "paid 5"
    await site.replay()


async def test_an_answer_from_a_client_that_rotated_first_waits_for_the_workers(site, teller):
    codec = AESGCMCodec({"old": OLD, "new": NEW}, current="new")
    async with site.engine(teller, codec=AESGCMCodec({"old": OLD})) as engine:
        parked = await engine.run(teller, "Pay")
        run = (await site.start(codec=codec)).get(parked.run_id)
        await run.resume(parked.interrupts[0].id)

        async def task_failed():
            history = await site.client.get_workflow_handle(run.id).fetch_history()
            return any(event.HasField("workflow_task_failed_event_attributes") for event in history.events)

        await until(task_failed)
    await site.start(teller, codec=codec)
    assert (await run.result()).content == "paid 5"


async def test_the_documented_codec_server_shows_a_large_result_to_the_temporal_command(site, endpoint, teller):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/encryption.md").read_text(), re.DOTALL)[-1]
    page = {"Engine": Engine}
    exec(example.partition("\nasync with")[0], page)
    engine = await site.start(teller, codec=AESGCMCodec(OLD))
    endpoint.script("long " * 10_000)
    result = await engine.run(teller, "Hi")
    async with test_utils.TestServer(page["codec_server"](engine, "")) as server:
        where = ["--workflow-id", result.run_id, "--codec-endpoint", f"http://127.0.0.1:{server.port}"]
        assert (await temporal(site, "workflow", "result", *where))["result"]["content"] == result.content


@pytest.mark.parametrize(
    "key",
    [
        bytearray(OLD),
        base64.b64encode(OLD) + b"\n",
        base64.urlsafe_b64encode(OLD).decode().rstrip("="),
        f'\ufeff "{base64.b64encode(OLD).decode()}"\r\n',
        OLD.hex().upper(),
    ],
)
async def test_a_key_is_taken_as_people_paste_it(key):
    once, twice = await AESGCMCodec(key).encode([HELLO, HELLO])
    assert once != twice
    assert await AESGCMCodec({"renamed": OLD}).decode([once, HELLO]) == [HELLO, HELLO]


@pytest.mark.parametrize(
    ("keys", "current", "message"),
    [
        (None, None, "empty or unset"),
        ({}, None, "no key"),
        ("made-up passphrase of 32 letters", None, "not 32 bytes"),
        ({"a": os.urandom(16)}, None, "'a' .* not 32 bytes"),
        ({"made-up" + "A" * 36: "a"}, None, "an id is 1 to 40"),
        ({"a": OLD, "b": NEW}, None, "current=.*'a', 'b'"),
        ({"a": OLD}, "made-up", "current=.*'a'"),
    ],
)
def test_a_bad_key_is_refused_and_not_repeated(keys, current, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        AESGCMCodec(keys, current=current)
    assert "made-up" not in str(raised.value)


def test_without_cryptography_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    with pytest.raises(ConfigurationError, match=r"bide\[crypto\]"):
        AESGCMCodec(OLD)
