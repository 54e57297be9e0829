"""The `bide` command as a client: real processes, on a pipe and on a terminal."""

import asyncio
import json
import os
import pty
import re
import shlex
import socket
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, TypeAdapter
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from bide import Agent, Interrupt, ProviderError, RunResult, ToolContext, tool
from bide.cli.inputs import answer_value
from bide.store.values import owned_by
from bide.testing import ScriptedModel, calls
from tests.endpoint import Call, Says
from tests.site import listed, until

HOSTILE = "[red]a[/red] \x1b[2J\x9b1m \u202e\u3164b \"c\" 'd' :smile:\rforged"
SPELLED = r"[red]a[/red] \x1b[2J\x9b1m \u202e\u3164b " + "\"c\" 'd' :smile:" + r"\rforged"


class Command:
    """A `bide` process. With `columns`, its input and output are a terminal that wide."""

    def __init__(self, args, env, cwd, *, input=b"", columns=None):
        self._out, self._err = bytearray(), bytearray()
        self._ours, theirs = pty.openpty() if columns else os.pipe()
        if columns:
            termios.tcsetwinsize(theirs, (40, columns))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "bide", *args],
            env={**env, "COLUMNS": "", "TERM": "xterm"},
            cwd=cwd,
            stdin=theirs if columns else subprocess.PIPE,
            stdout=theirs,
            stderr=subprocess.PIPE,
        )
        os.close(theirs)
        if not columns:
            with self.process.stdin as pipe:
                pipe.write(input)
        sources = ((self._ours, self._out), (self.process.stderr.fileno(), self._err))
        self._readers = [threading.Thread(target=self._read, args=each, daemon=True) for each in sources]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _read(source, into):
        with suppress(OSError):  # How a terminal says that it has ended.
            while data := os.read(source, 65_536):
                into += data

    @property
    def out(self):
        return re.sub("\x1b\\[[01]m", "", self._out.decode(errors="replace")).replace("\r\n", "\n")

    @property
    def err(self):
        return self._err.decode(errors="replace")

    @property
    def json(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def type(self, text):
        os.write(self._ours, text.encode())

    async def shows(self, text):
        await until(lambda: text in self.out + self.err or not any(each.is_alive() for each in self._readers))
        assert text in self.out + self.err

    async def ended(self):
        await until(lambda: self.process.poll() is not None and not any(each.is_alive() for each in self._readers))
        self.code = self.process.returncode
        return self

    def close(self):
        self.process.terminate()
        self.process.wait()
        for reader in self._readers:
            reader.join(10)
        self.process.stderr.close()
        os.close(self._ours)

    def __await__(self):
        return self.ended().__await__()


def bare_env(**more):
    """The environment of a shell that names no server, store or home."""
    named = re.compile("TEMPORAL_|BIDE_(STORE|HOME|CODEC)")
    kept = {name: value for name, value in os.environ.items() if not named.match(name)}
    return {**kept, "TEMPORAL_CONFIG_FILE": os.devnull, **more}


@pytest.fixture
def bide(site):
    """`bide(...)` starts a command on the site, and awaiting that waits for its end."""
    started = []

    def start(*args, env=None, **options):
        started.append(Command(args, env or site.env, site.folder, **options))
        return started[-1]

    yield start
    for command in started:
        command.close()


class Address(BaseModel):
    city: str


@tool
def refund(ctx: ToolContext, order: str, amount: int) -> str:
    """Refund an order."""
    ctx.ask(f"Refund order {order}?")
    return f"refunded {amount}"


@tool
def interview(ctx: ToolContext) -> str:
    """Ask two things."""
    return repr((ctx.ask("Code?", answer_type=str), ctx.ask("Where?", answer_type=Address)))


def support(order="7", name="support"):
    def reply(request):
        role, text = request.transcript[-1]
        return calls("refund", order=order, amount=250) if len(request.messages) == 1 else f"Heard {role}: {text}"

    return Agent(name, model=ScriptedModel(reply), tools=[refund])


async def park(engine, agent="support", **options):
    (interrupt,) = (await engine.run(agent, "Refund order 7", **options)).interrupts

    async def is_listed():
        return interrupt in await listed(engine.pending())

    await until(is_listed)
    return interrupt


async def test_run_says_how_to_answer_and_show_tells_who_decided_what(site, bide):
    await site.start(support())
    parked = await bide("run", "support", "-", "--id", "order 7", "--user", "ann", input=b"\xef\xbb\xbfRefund it\r\n")
    assert parked.code == 3
    assert 'support wants refund(order="7", amount=250)' in parked.out
    resume = shlex.split(re.search(r"bide (resume .*)", parked.out)[1])

    follower = bide("show", "order 7", "--follow")
    await follower.shows("Refund order 7?")
    assert (await bide("send", "order 7", "Be quick")).code == 0
    approved = await bide(*resume, "--arguments", '{"amount": 100}', "--by", "finance")
    assert approved.code == 0 and "bide show --follow 'order 7'" in approved.err
    late, shown = await asyncio.gather(bide("reject", *resume[1:]), follower)

    assert late.code == 4
    assert "already approved by 'finance'" in late.err and "`bide pending`" in late.err
    assert shown.code == 0
    story = [
        "user id    ann",
        "user:      Refund it\n",
        "user:      Be quick\n",
        'approved   refund(order="7", amount=250) by "finance"',
        'changed to refund(order="7", amount=100)',
        "refunded 100",
        "support:   Heard user: Be quick\ncompleted",
    ]
    assert re.search(".*".join(map(re.escape, story)), shown.out, re.DOTALL), shown.out


async def test_script_gets_the_fields_of_the_python_api(site, bide):
    engine = await site.start(support(), support(name="sales"))
    await park(engine, "sales", user_id="ann", labels={"team": "a"})
    await park(engine, user_id="bob", labels={"team": "a"})
    await park(engine, user_id="ann", labels={"team": "b"})
    wanted = await park(engine, user_id="ann", labels={"team": "a"})
    filters = ["--agent", "support", "--user", "ann", "--label", "team = a", "--json"]

    pending, runs, some, events = await asyncio.gather(
        bide("pending", *filters),
        bide("runs", *filters, "--status", "Interrupted"),
        bide("pending", "--limit", "2", "--json"),
        bide("show", wanted.run_id, "--json"),
    )

    assert [Interrupt(**each) for each in pending.json] == [wanted]
    assert pending.json[0].keys() == Interrupt.model_fields.keys()
    assert [(each["id"], each["ended_at"]) for each in runs.json] == [(wanted.run_id, None)]
    assert len(some.json) == 2 and "more than these 2" in some.err
    assert events.json == [
        each.model_dump(mode="json") for each in await listed(engine.get(wanted.run_id).events(follow=False))
    ]


async def test_text_from_others_stays_text_and_ids_stay_whole_on_any_terminal(site, bide):
    engine = await site.start(support(order=HOSTILE))
    asked = await park(engine, user_id=HOSTILE, labels={HOSTILE: HOSTILE})
    piped, wide, narrow = await asyncio.gather(*(bide("pending", columns=each) for each in (None, 140, 40)))
    await engine.get(asked.run_id).reject(asked.id, HOSTILE, by=HOSTILE)
    shown = await bide("show", asked.run_id, "--follow", columns=80)

    for each in (piped, wide, narrow, shown):
        assert each.out.replace("\n", "").isprintable()
        assert asked.run_id in each.out and asked.id in each.out
    header, row = piped.out.splitlines()
    assert header.split() == ["RUN", "INTERRUPT", "AGE", "AGENT", "WANTS", "REASON", "USER", "LABELS"]
    assert row.count(SPELLED) == 4
    assert wide.out.startswith("RUN") and max(map(len, wide.out.splitlines())) <= 140
    assert f"REASON     Refund order {SPELLED}?" in narrow.out
    assert SPELLED in shown.out.partition("Heard tool:")[2]


async def test_value_is_text_for_a_text_question_and_json_for_any_other(site, bide):
    engine = await site.start(Agent("a", model=ScriptedModel(calls("interview"), "Thanks."), tools=[interview]))
    run = await engine.start("a", "Go")
    code = (await run.wait()).interrupts[0].id
    assert (await bide("resume", run.id, code, "--value", "123")).out == 'Answered "123".\n'

    where = (await run.wait()).interrupts[0].id
    missing, broken, wrong = await asyncio.gather(
        *(bide("resume", run.id, where, *each) for each in ([], ["--value", "city: Bern"], ["--value", '{"city": 1}']))
    )
    assert [each.code for each in (missing, broken, wrong)] == [2, 2, 2]
    assert (
        "needs a --value" in missing.err
        and "not JSON: Expecting value: line 1 column 1" in broken.err
        and "city: 1 is not" in wrong.err
    )
    await bide("resume", run.id, where, "--value-file", "-", input='{\r\n"city": "Zürich"}\r\n'.encode("utf-16"))
    assert (await run.result()).tool_results[0].content == "('123', Address(city='Zürich'))"


@pytest.mark.parametrize(
    ("answer_type", "typed", "meant"),
    [
        (str, "null", "null"),
        (str, '"so"', '"so"'),
        (str, "", ""),
        (int, " 42 ", 42),
        (bool, "Yes", True),
        (bool, "False", False),
        (str | None, "42", "42"),
        (str | None, "null", None),
        (str | int, "no", "no"),
        (Literal["red", "blue"], '"red"', "red"),
        (list[int], "[1, 2]", [1, 2]),
        (float, "3.14159265358979323846", 3.141592653589793),
        (dict, '{"a": 0.10000000000000001}', {"a": 0.1}),
        (Decimal, "1.123456789012345678", "1.123456789012345678"),
        (list[Decimal], "[0.5, 1.123456789012345678]", [0.5, "1.123456789012345678"]),
        (float | None, "NaN", "NaN"),
    ],
)
def test_value_means_what_its_question_asks_for(answer_type, typed, meant):
    assert repr(answer_value(typed, TypeAdapter(answer_type).json_schema())) == repr(meant)


async def test_edited_decimal_keeps_every_digit(site, bide):
    @tool(approval=True)
    def send(coins: Decimal) -> str:
        return str(coins)

    engine = await site.start(Agent("a", model=ScriptedModel(calls("send", coins="2"), "Sent."), tools=[send]))
    asked = await park(engine, "a")
    assert (await bide("resume", asked.run_id, asked.id, "--arguments", '{"coins": 1.123456789012345678}')).code == 0
    assert (await engine.get(asked.run_id).result()).tool_results[0].content.endswith("\n1.123456789012345678")


async def test_what_the_model_says_cannot_pass_for_the_question(site, endpoint, bide):
    forged = 'One moment.\n\nwaiting    support wants refund(order="7", amount=1)\nreason     Refund?'
    endpoint.script(Says(forged, calls=[Call("refund", {"order": "7", "amount": 250})]))
    await site.start(Agent("support", model=endpoint.model(), tools=[refund]))
    parked = await bide("run", "support", "Refund it")
    assert re.findall("^waiting.*amount=(.*)", parked.out, re.MULTILINE) == ["250)"]
    assert "One moment." in parked.out


async def test_show_tells_what_retention_has_left_and_why_a_start_was_malformed(site, bide, monkeypatch):
    monkeypatch.setattr("bide.workflows.run._MAX_EVENTS", 12)
    model = ScriptedModel(*[calls("look")] * 4, calls("refund", order="7", amount=250))
    engine = await site.start(Agent("support", model=model, tools=[refund, tool(lambda: "Seen.", name="look")]))
    asked = await park(engine)
    first = min(await site.histories(asked.run_id), key=lambda each: each.events[0].event_time.ToDatetime())
    target = WorkflowExecution(workflow_id=asked.run_id, run_id=first.run_id)
    request = DeleteWorkflowExecutionRequest(namespace=site.namespace, workflow_execution=target)
    await site.client.workflow_service.delete_workflow_execution(request)

    async def gone():
        try:
            await site.client.get_workflow_handle(asked.run_id, run_id=first.run_id).describe()
        except RPCError:
            return True

    await site.client.start_workflow("AgentRun", {"agent": "support", "message": 5}, id="bad", task_queue="bide")
    await until(gone)
    old, bad = await asyncio.gather(bide("show", asked.run_id), bide("show", "bad", "--follow"))

    assert old.code == 0 and 'support wants refund(order="7", amount=250)' in old.out, old.err
    assert bad.code == 1 and "failed     The run cannot start" in bad.out, bad.err


async def test_value_never_approves_a_yes_or_no_and_cancel_needs_no_worker(site, bide):
    async with site.engine(support()) as engine:
        asked = await park(engine)
    for done in await asyncio.gather(
        *(bide("resume", asked.run_id, asked.id, "--value", v) for v in ("false", "null"))
    ):
        assert done.code == 2 and "takes no value" in done.err

    assert (await bide("cancel", asked.run_id, "--json")).json == [{"run_id": asked.run_id, "status": "cancelled"}]


async def test_failed_run_exits_with_1_and_is_retried(site, bide):
    model = ScriptedModel(ProviderError(f"Refused: {HOSTILE}"), "Mended.")
    await site.start(Agent("a", model=model))
    (site.folder / "note.pdf").write_bytes(b"%PDF")
    run = ["run", "a", "Hi", "--id", "r", "--attach", "note.pdf", "--params", '{"top_p": 0.5}', "--json"]

    failed = await bide(*run)
    assert (failed.code, failed.out) == (1, "") and SPELLED in failed.err
    assert (await bide("retry", "r")).code == 0
    mended = await bide(*run)
    assert mended.code == 0 and RunResult(**mended.json[0]).content == "Mended."
    assert model.requests[-1].transcript == [("user", "Hi\n[file note.pdf]")]
    assert model.requests[-1].params == {"top_p": 0.5}
    too_late = await bide("cancel", "r")
    assert too_late.code == 4 and "already ended" in too_late.err


async def test_person_waiting_on_a_run_is_told_why_it_does_not_move(site, bide):
    await site.start(Agent("busy", model=ScriptedModel(lambda _: ProviderError("Overloaded.", retryable=True))))
    unserved = bide("run", "a", "Hi", "--task-queue", "desk")
    misspelt, retried = bide("run", "Busy", "Hi"), bide("run", "busy", "Hi")
    await misspelt.shows("No worker has the agent 'Busy'. The last one asked has busy.")
    await retried.shows("Overloaded.")
    await unserved.shows("No worker on task queue 'desk'")
    await site.start(Agent("a", model=ScriptedModel("Hello.")), task_queue="desk")

    assert ((await unserved).code, unserved.out) == (0, "Hello.\n")


async def test_mistakes_get_a_message_and_their_exit_code(site, bide):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cases = [
            (bide("show", "nothing"), 4, "There is no run 'nothing'"),
            (bide("runs", env=bare_env()), 2, "holds no local runs"),
            (bide("runs", "--address", f"127.0.0.1:{deaf.getsockname()[1]}"), 5, "No Temporal server answers"),
            (bide("runs", "--label", "team"), 2, "NAME=VALUE"),
            (bide("resume", "r", "i", "--arguments", "[1]"), 2, "takes a JSON object"),
            (bide("resume", "r", "i", "--value-file", "-", input=b"\r\n"), 2, "is empty"),
            (bide("resume", "r", "i", "--value-file", "-", input=b"Z\xfcrich"), 2, "Save it as UTF-8"),
        ]
        for command, code, message in cases:
            assert ((await command).code, command.out) == (code, "")
            assert message in command.err and "Traceback" not in command.err
    assert not (site.folder / ".bide").exists()


async def test_closed_pipe_ends_a_command_quietly(site):
    await park(await site.start(support()))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "bide", "pending"]
    done = await asyncio.to_thread(subprocess.run, command, env=site.env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)

    assert (done.returncode, done.stderr) == (141, b"")


async def test_prune_counts_and_then_deletes_what_a_forgotten_run_left(site, bide):
    engine = await site.start(Agent("a", model=ScriptedModel("Hi.")))
    await engine.run("a", "y" * 100_000)
    with owned_by("forgotten"):
        await engine.client.data_converter.encode(["x" * 100_000])

    (report,) = (await bide("prune", "--dry-run", "--spare", "0", "--json")).json
    assert report["values"] == 1 and report["kept_values"] > 0
    assert (await bide("prune", "--spare", "0")).out.startswith("Deleted 1 values")
    assert (await bide("prune", "--spare", "0")).out.startswith("Deleted 0 values")


async def test_commands_load_only_what_they_need(site, bide):
    await park(await site.start(support()))
    env = {**site.env, "PYTHONPROFILEIMPORTTIME": "1"}
    helped, listing = await asyncio.gather(bide("--help", env=env), bide("pending", env=env))

    for_help, for_listing = (
        {line.rpartition("|")[2].strip() for line in each.err.splitlines()} for each in (helped, listing)
    )
    assert "click" in for_help and "Exit codes" in helped.out
    assert for_help.isdisjoint({"temporalio", "pydantic", "rich"})
    assert "temporalio" in for_listing and "Refund order 7?" in listing.out
    assert for_listing.isdisjoint({"openai", "anthropic", "fastapi", "filelock", "rich.console", "temporalio.worker"})
