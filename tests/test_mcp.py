"""An agent uses the tools of MCP servers, which are real processes, over stdio and streamable HTTP."""

import asyncio
import json
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from bide import Agent, BideError, ConfigurationError, RunCancelledError, UnavailableError
from bide.history.reader import History
from bide.mcp import MCPServer
from bide.worker.devserver import free_port
from tests.endpoint import Call, Says, calls
from tests.mcp_old_server import serve_http
from tests.mcp_server import PIXEL, TOKEN, TOOLS
from tests.site import ROOT, listed, until

OLD_SERVER = str(ROOT / "tests" / "mcp_old_server.py")


class Shop:
    """tests/mcp_server.py behind one transport. Over HTTP it is the test that starts it, and restarts it."""

    def __init__(self, site, transport):
        self.transport, self.port, self.process = transport, free_port(), None
        self._env = {"TEST_NOTES": str(site.folder / "notes"), "PYTHONPATH": str(ROOT), "REGION": "eu-west-1"}

    def server(self, **options):
        if self.transport == "http":
            reach = {"url": f"http://127.0.0.1:{self.port}/mcp", "headers": {"Authorization": f"Bearer {TOKEN}\n"}}
            return MCPServer(**{**reach, **options})
        return MCPServer(sys.executable, ["-m", "tests.mcp_server"], env={**self._env, "API_KEY": TOKEN}, **options)

    async def start(self):
        if self.transport == "http":
            self.stop()
            self.process = subprocess.Popen([sys.executable, "-m", "tests.mcp_server", str(self.port)], env=self._env)
            await until(self._listens)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(params=["stdio", "http"])
async def shop(request, site):
    shop = Shop(site, request.param)
    await shop.start()
    yield shop
    shop.stop()


stdio_only = pytest.mark.parametrize("shop", ["stdio"], indirect=True)


def old_server(tools, env=(), **options):
    tools = [{"name": name, "inputSchema": schema} for name, schema in tools.items()]
    return MCPServer(sys.executable, [OLD_SERVER], env={"TOOLS": json.dumps(tools), **dict(env)}, **options)


def old_servers_running():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * (OLD_SERVER in child.cmdline())
    return found


def clerk(endpoint, *tools):
    return Agent("clerk", model=endpoint.model(), tools=tools)


async def use(engine, endpoint, name, /, **arguments):
    """The result of one call, in a run of its own."""
    endpoint.script(calls(name, **arguments), "Done.")
    [result] = (await engine.run("clerk", "Go")).tool_results
    return result


async def test_an_agent_uses_the_tools_of_a_server_over_one_connection(site, endpoint, shop):
    engine = await site.start(clerk(endpoint, shop.server()))
    first = await use(engine, endpoint, "pid")
    offered = endpoint.requests[0].tools
    assert list(offered) == TOOLS
    assert offered["pid"] == {"type": "object", "properties": {}}

    cases = [
        (Call("pay", {"amount": 5}), "ok", "paid 5"),
        (Call("pay", {"amount": "five"}), "error", "amount: 'five' is not of type 'integer'"),
        (Call("missing"), "error", "page not found"),
        (Call("refuse"), "error", "no such city"),
        (Call("sign_in"), "error", "sign in first"),
        (Call("crash"), "unknown", "the ledger broke"),
        (Call("ask"), "unknown", "Elicitation not supported"),
        (Call("in_rounds", {"fail": False}), "ok", "second round"),
        (Call("in_rounds", {"fail": True}), "unknown", "the state has expired"),
        (Call("big"), "ok", "x" * 2_000_000),
        (Call("pid"), "ok", first.content),
    ]
    endpoint.script(Says(calls=[call for call, _, _ in cases]), "Done.")
    results = (await engine.run("clerk", "Go")).tool_results
    for result, (_, status, content) in zip(results, cases, strict=True):
        assert (result.status, content in result.content) == (status, True), result.content[:300]
    once = dict.fromkeys(["pay", "missing", "refuse", "sign_in", "crash", "ask", "big"], 1)
    assert Counter(site.notes) == {**once, "pid": 2, "in_rounds": 4}


async def test_a_server_that_dies_mid_call_gives_an_unknown_outcome_and_one_that_died_before_does_not(
    site, endpoint, shop
):
    engine = await site.start(clerk(endpoint, shop.server(per_tool={"pay": {"approval": True}})))
    assert (await use(engine, endpoint, "die")).status == "unknown"
    assert site.notes == ["die"]  # Its hint says that it is safe to repeat.
    await shop.start()
    process = psutil.Process(int((await use(engine, endpoint, "pid")).content))

    endpoint.script(calls("pay", amount=5), "Done.")
    run = await engine.start("clerk", "Pay")
    [interrupt] = (await run.wait()).interrupts
    process.kill()
    await run.resume(interrupt.id, arguments={"amount": 4})
    await shop.start()
    [result] = (await run.result()).tool_results
    assert (result.status, "paid 4" in result.content, site.notes.count("pay")) == ("ok", True, 1)


async def test_a_call_that_never_returns_is_ended_by_its_timeout_or_by_cancel(site, endpoint, shop):
    server = shop.server(per_tool={"gate": {"timeout": 1}})
    engine = await site.start(clerk(endpoint, server), heartbeat_timeout=3)
    endpoint.script(calls("hang"))
    run = await engine.start("clerk", "Go")
    await until(lambda: "hang" in site.notes)
    assert (await use(engine, endpoint, "gate")).status == "unknown"
    assert (await use(engine, endpoint, "pay", amount=1)).content == "paid 1"
    await run.cancel()
    with pytest.raises(RunCancelledError) as raised:
        await run.result()
    assert raised.value.messages[-1].status == "unknown"
    await until(lambda: "hang was cancelled" in site.notes)

    # What ended `gate` after its own second would have ended `hang`, which was given no timeout, after this.
    history = History(engine.client, run.id)
    pinned = await history.pinned(await history.latest())
    assert (pinned.tools["gate"].timeout, pinned.tools["hang"].timeout) == (1, 300)


async def test_credentials_are_recorded_nowhere_even_when_the_server_repeats_them(site, endpoint, shop):
    engine = await site.start(clerk(endpoint, shop.server(per_tool={"pay": {"approval": True}})))
    assert (await use(engine, endpoint, "leak", fail=False)).content == "token [hidden] in eu-west-1"
    assert (await use(engine, endpoint, "leak", fail=True)).content.startswith("token [hidden] in")
    endpoint.script(calls("pay", amount=1))
    assert (await engine.run("clerk", "Pay", context={"token": "canary-1"})).status == "interrupted"
    if shop.transport == "http":
        url = f"http://127.0.0.1:{shop.port}/mcp?key=made-up-query-key"
        wrong = shop.server(url=url, headers={"Authorization": "Bearer made-up-wrong-token"})
        other = await site.start(clerk(endpoint, wrong), task_queue="other")
        with pytest.raises(ConfigurationError, match=r"'127.0.0.1:\d+' answered HTTP 401. Check the credentials"):
            await other.run("clerk", "Go")

    async def all_listed():
        return len(await listed(engine.runs())) == (4 if shop.transport == "http" else 3)

    await until(all_listed)
    recorded = await site.recorded()
    assert b"canary-1" in recorded
    assert b"made-up" not in recorded
    assert not any("canary-1" in json.dumps(request.body) for request in endpoint.requests)


@stdio_only
async def test_every_kind_of_result_reaches_the_model(site, endpoint, shop, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "for the worker alone")
    engine = await site.start(clerk(endpoint, shop.server(cwd=site.folder)))

    def text(words):
        return {"type": "text", "text": words}

    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    audio = {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"}
    cases = [
        ([], None, ""),
        ([text("a"), text("b")], None, "a\nb"),
        ([], {"n": 1}, '{"n":1}'),
        ([text('{"n": 1}')], {"n": 1}, '{"n": 1}'),
        ([text("7")], {"result": "7"}, "7"),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([text("Two rows")], {"rows": [1, 2]}, 'Two rows\n{"rows":[1,2]}'),
        ([resource(text="hi")], None, "[resource file:///a]\nhi"),
        ([resource(blob="aGk=", mimeType="text/csv")], None, "[resource file:///a]\nhi"),
        ([{"type": "resource_link", "uri": "file:///a", "name": "Report"}], None, "[resource file:///a] Report"),
        ([audio], None, "[audio, of type audio/wav, which cannot be shown]"),
        ([text("Look"), {"type": "image", "data": PIXEL, "mimeType": "image/png"}], None, "Look\n[image image/png]"),
    ]  # fmt: skip
    echoes = [Call("echo", {"result": {"content": blocks, "structuredContent": value}}) for blocks, value, _ in cases]
    endpoint.script(Says(calls=[*echoes, Call("where"), Call("key")]), "Done.")
    result = await engine.run("clerk", "Go")
    *echoed, where, key = (each.content for each in result.tool_results)
    assert echoed == [expected for _, _, expected in cases]
    assert f"data:image/png;base64,{PIXEL}" in json.dumps(endpoint.requests[-1].body)
    assert json.loads(where) == [str(site.folder), "eu-west-1", None]
    assert key == result.messages[1].tool_calls[-1].key


@stdio_only
async def test_parked_runs_keep_their_tools_when_the_server_gains_one(site, endpoint, shop):
    endpoint.script(lambda request: "Done." if request.results else calls("pay", amount=1))
    agent = clerk(endpoint, shop.server(approval=True))
    async with site.engine(agent) as engine:
        parked = [await engine.run(agent, "Pay") for _ in range(2)]
    (site.folder / "extra").touch()
    engine = await site.start(agent)
    for each in parked:
        await engine.get(each.run_id).resume(each.interrupts[0].id)
        assert (await engine.get(each.run_id).result()).content == "Done."
        assert "extra" not in endpoint.requests[-1].tools
    await engine.run(agent, "Pay")
    assert "extra" in endpoint.requests[-1].tools
    await site.replay()


@stdio_only
async def test_closing_one_engine_spares_the_calls_of_another_that_shares_the_server(site, endpoint, shop):
    agent = clerk(endpoint, shop.server())
    async with site.engine(agent) as engine:
        async with site.engine(agent, task_queue="other") as other:
            process = psutil.Process(int((await use(other, endpoint, "pid")).content))
            endpoint.script(calls("gate"), "Done.")
            run = await engine.start(agent, "Go")
            await until(lambda: "gate" in site.notes)
        (site.folder / "open").touch()
        assert (await run.result()).tool_results[0].content == "through"
    assert not process.is_running()


async def test_one_server_object_serves_several_event_loops_and_leaves_no_process(site, endpoint):
    endpoint.script(lambda request: "Done." if request.results else calls("ping"))
    server = old_server({"ping": {"type": "object"}})

    async def work(queue):
        async with site.engine(clerk(endpoint, server), task_queue=queue) as engine:
            return (await engine.run("clerk", "Go")).tool_results[0].content

    at_once = await asyncio.gather(work("a"), *(asyncio.to_thread(asyncio.run, work(queue)) for queue in "bc"))
    assert [*at_once, await work("d")] == ["ping {}"] * 4
    assert not old_servers_running()


async def test_a_run_cancelled_while_its_server_starts_harms_no_other(site, endpoint):
    hold = site.folder / "hold"
    hold.touch()
    agent = clerk(endpoint, old_server({"ping": {"type": "object"}}, {"HOLD": hold}))
    async with site.engine(agent) as engine:
        run = await engine.start(agent, "Go")
        [process] = await until(old_servers_running)
        await run.cancel()
        hold.unlink()
        with pytest.raises(RunCancelledError):
            await run.result()
        assert (await use(engine, endpoint, "ping")).content == "ping {}"
        assert old_servers_running() == [process]

    hold.touch()
    async with site.engine(agent) as engine:
        await engine.start(agent, "Go")
        await until(old_servers_running)
    assert not old_servers_running()


async def test_names_and_schemas_that_providers_refuse_are_made_valid(site, endpoint):
    by_id, by_name = ({"properties": {key: {"type": "string"}}, "required": [key]} for key in ("id", "name"))
    tools = {
        "files.read": {},
        "a/b": {"type": "object", "properties": None},
        "a b": {"type": "string"},
        "x" * 100: {"type": "object"},
        "find": {"oneOf": [by_id, by_name]},
        "get": {"$ref": "#/$defs/Query", "$defs": {"Query": by_id}},
        "odd": {"type": "object", "properties": {"s": {"type": "string", "pattern": r"^\p{L}+$"}}},
    }
    agent = Agent("clerk", model=endpoint.model(), tools={"docs": old_server(tools)})
    engine = await site.start(agent)
    assert (await use(engine, endpoint, "docs_files_read", path="a")).content == "files.read {'path': 'a'}"
    offered = endpoint.requests[0].tools
    assert len(offered) == len(tools)
    for name, schema in offered.items():
        assert name.isidentifier() and len(name) <= 64
        assert schema["type"] == "object" and isinstance(schema["properties"], dict)
        assert not schema.keys() & {"oneOf", "$ref"}
    assert list(offered["docs_find"]["properties"]) == ["id", "name"]
    assert offered["docs_get"]["required"] == ["id"]
    assert (await use(engine, endpoint, "docs_find", id="1", name="a")).status == "error"
    assert (await use(engine, endpoint, "docs_odd", s="é")).status == "ok"


async def test_an_older_server_works_with_its_habits(site, endpoint):
    engine = await site.start(clerk(endpoint, old_server({"echo": {"type": "object"}}, {"EXIT_IF_PROBED": 1})))
    assert (await use(engine, endpoint, "echo", result={"structuredContent": {"n": 1}})).content == '{"n":1}'
    assert (await use(engine, endpoint, "echo", result={"content": [{"type": "hologram"}]})).status == "unknown"
    assert len(old_servers_running()) == 1


async def test_only_the_chosen_tools_are_offered_each_with_its_own_options(site, endpoint):
    tools = dict.fromkeys(["read", "write", "drop"], {"type": "object"})  # noqa: RUF024
    server = old_server(tools, only=["read", "write"], approval=True, per_tool={"read": {"approval": False}})
    engine = await site.start(clerk(endpoint, server))
    endpoint.script(Says(calls=[Call(name) for name in tools]))
    result = await engine.run("clerk", "Go")
    assert list(endpoint.requests[0].tools) == ["read", "write"]
    assert [each.tool for each in result.interrupts] == ["write"]
    assert {each.name: each.status for each in result.tool_results} == {"read": "ok", "drop": "error"}


@pytest.mark.parametrize(
    ("options", "statuses", "outcome", "sent"),
    [
        ({}, [404], "ok", 2),  # The server forgot the session, so it did nothing.
        ({}, [429], "error", 1),
        ({}, [502], "unknown", 1),
        ({"idempotent": True}, [502], "ok", 2),
    ],
)
async def test_a_call_is_sent_again_only_when_that_is_safe(site, endpoint, options, statuses, outcome, sent):
    seen = []

    def on_call():
        seen.append(None)
        return statuses[len(seen) - 1] if len(seen) <= len(statuses) else None

    async with (
        serve_http([{"name": "pay", "inputSchema": {"type": "object"}}], on_call) as url,
        site.engine(clerk(endpoint, MCPServer(url, **options))) as engine,
    ):
        assert ((await use(engine, endpoint, "pay")).status, len(seen)) == (outcome, sent)


async def test_a_server_that_is_down_does_not_hold_up_the_tools_of_another(site, endpoint):
    hold = site.folder / "flaky"
    hold.write_text(f"#!/bin/sh\nexec {sys.executable} {OLD_SERVER}\n")
    hold.chmod(0o700)
    flaky = MCPServer(hold, env={"TOOLS": "[]"})
    agent = clerk(endpoint, flaky, old_server({"pay": {"type": "object"}}, approval=True))
    endpoint.script(calls("pay"), "Done.")
    async with site.engine(agent) as engine:
        parked = await engine.run(agent, "Go")
    hold.unlink()
    run = (await site.start(agent, start_timeout=1)).get(parked.run_id)
    await run.resume(parked.interrupts[0].id)
    assert (await run.result()).tool_results[0].content == "pay {}"


async def test_a_server_that_someone_else_wrote(site, endpoint):
    server = MCPServer(sys.executable, ["-m", "mcp_server_time", "--local-timezone", "UTC"], idempotent=True)
    engine = await site.start(clerk(endpoint, server))
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    converted = await use(engine, endpoint, "convert_time", time="12:00", **zones)
    assert "T21:00:00+09:00" in converted.content
    wrong = await use(engine, endpoint, "get_current_time", timezone="Moon/Base")
    assert (wrong.status, "Moon/Base" in wrong.content) == ("error", True)


@pytest.mark.parametrize(
    ("server", "error", "message"),
    [
        (lambda: old_server({"pay": {}}, per_tool={"Pay": {"approval": True}}), ConfigurationError, "'Pay'.*has: pay"),
        (lambda: old_server({"pay": {}}, only=["pey"]), ConfigurationError, "'pey', which only="),
        (lambda: MCPServer("no-such-program --key made-up"), ConfigurationError, "'no-such-program' cannot be started"),
        (lambda: MCPServer(sys.executable, ["-c", "pass"], name="crm"), ConfigurationError, "'crm'.*it exited"),
    ],
)
async def test_a_server_that_cannot_work_fails_the_run_and_says_why(site, endpoint, server, error, message):
    engine = await site.start(clerk(endpoint, server()))
    with pytest.raises(error, match=message):
        await engine.run("clerk", "Go")
    assert not endpoint.requests


async def test_the_url_of_the_older_sse_transport_fails_the_run_at_once(site, endpoint):
    async with serve_http([], None) as url:
        engine = await site.start(clerk(endpoint, MCPServer(url.replace("/mcp", "/sse"))))
        with pytest.raises(ConfigurationError, match=r"HTTP 405.*streamable HTTP endpoint"):
            await engine.run("clerk", "Go")


async def test_a_server_that_stays_down_fails_the_run_after_a_bounded_wait(site, endpoint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = MCPServer(f"http://me:made-up-pass@127.0.0.1:{closed.getsockname()[1]}/made-up-path?key=made-up")
        engine = await site.start(clerk(endpoint, server), start_timeout=0.5)
        with pytest.raises(UnavailableError, match="Check that it is up") as raised:
            await engine.run("clerk", "Go")
    assert "made-up" not in f"{raised.value} {server!r}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a command"),
        ({"command": "a", "url": "http://127.0.0.1/mcp"}, "either a command"),
        ({"command": "a", "headers": {"a": "made-up"}}, "either a command"),
        ({"command": "a", "args": "--key made-up"}, "as a list"),
        ({"command": "a", "env": {"KEY": None}}, r"env\['KEY'\] .* is None"),
        ({"url": "localhost:80/made-up"}, "must be like https"),
        ({"url": "http://127.0.0.1/mcp", "headers": {"a": "made-up\nb"}}, "line break"),
        ({"command": "a", "aproval": True}, "aproval="),
        ({"command": "a", "per_tool": {"pay": True}}, "maps names to options"),
        ({"command": "a", "per_tool": {"pay": {"approval": "yes"}}}, "'pay': approval="),
    ],
)
def test_a_mistake_in_the_declaration_is_refused_at_once(options, message):
    with pytest.raises(BideError, match=message) as raised:
        MCPServer(**options)
    assert "made-up" not in str(raised.value)


def test_without_the_sdk_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "bide.agents.mcp_pool", raising=False)
    monkeypatch.setitem(sys.modules, "mcp_types", None)
    with pytest.raises(ConfigurationError, match=r"bide\[mcp\]"):
        MCPServer("a")
