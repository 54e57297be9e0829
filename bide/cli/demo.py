"""`bide demo`: a refund waits for approval, its worker is killed, and it is still paid exactly once."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import click

from bide.cli import shop, story
from bide.cli.serving import links
from bide.cli.terminal import field, say
from bide.client.engine import Engine
from bide.client.run import Run
from bide.core.errors import BideError, InterruptNotPendingError
from bide.core.events import AnswerEvent
from bide.core.interrupts import Interrupt

T = TypeVar("T")

_REQUEST = "Please refund order 7, 250 euros."


async def demo() -> None:
    say("The model here is scripted, so no API key is needed. The server, the workers and the kill are real.")
    with tempfile.TemporaryDirectory(prefix="bide-demo-") as name:
        folder = Path(name)
        async with Engine.local(home=folder / "home") as engine, links(engine):
            await _play(engine, folder)


async def _play(engine: Engine, folder: Path) -> None:
    with _worker(folder) as first:
        _step(f"1. A worker starts (pid {first.pid}), and a customer writes: {_REQUEST}")
        run = await engine.start("support", _REQUEST, id="refund-order-7")
        (interrupt,) = (await _while_alive(first, run.wait())).interrupts
        _step(f"2. The agent wants {story.call(interrupt.tool, interrupt.arguments)}, and the run waits for approval.")
        say(f"   {engine.ui_url}/namespaces/{engine.client.namespace}/workflows/{run.id}")
    _step(f"3. kill -9 {first.pid}: the worker is dead (exit status {first.returncode}).")
    say(f"   The run is still {(await run.state()).status}. Refunds so far: {len(_refunds(folder))}")

    _step("4. The answer needs no worker.")
    answer = await _decide(run, interrupt)
    field(f"   {answer.outcome}", story.decision(answer), 12)

    with _worker(folder) as second:
        _step(f"5. A new worker starts (pid {second.pid}), and takes the run up where it stopped.")
        result = await _while_alive(second, run.result())
    say(f"   The agent replies: {result.content}")
    click.echo()
    say(f"Status: {result.status}")
    refunds = _refunds(folder)
    say(f"Refunds in the ledger: {len(refunds)}" + "".join(f" ({each})" for each in refunds))


async def _decide(run: Run, interrupt: Interrupt) -> AnswerEvent:
    """The answer that won, whether it was given here, in the inbox or in the Temporal UI."""
    decided = asyncio.ensure_future(anext(each async for each in run.events() if each.type == "answer"))
    try:
        with suppress(InterruptNotPendingError):
            if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
                say("   There is no terminal to ask at, so the demo approves.")
                await run.resume(interrupt.id, by="the demo")
            elif (yes := await _ask(interrupt.reason, decided)) is not None:
                await (run.resume if yes else run.reject)(interrupt.id, by="you")
        return await decided
    finally:
        decided.cancel()


async def _ask(question: str, decided: asyncio.Future[AnswerEvent]) -> bool | None:
    """Yes or no, or None if the answer came from elsewhere first."""
    say("   Answer here, or in your browser with the links above.")
    while True:
        click.echo(f"   {question} [y/n] ", nl=False)
        typed = _next_line()
        either: list[asyncio.Future[str] | asyncio.Future[AnswerEvent]] = [typed, decided]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if decided.done():
            click.echo()
            return None
        if not typed.result():
            raise click.Abort
        if (word := typed.result().strip().lower()) in ("y", "yes", "n", "no"):
            return word.startswith("y")


def _next_line() -> asyncio.Future[str]:
    """Read on a daemon thread and past Python's buffer, since the demo must be able to end while nobody types."""
    loop = asyncio.get_running_loop()
    line: asyncio.Future[str] = loop.create_future()

    def read() -> None:
        with suppress(OSError, RuntimeError):  # The terminal or the loop has gone.
            loop.call_soon_threadsafe(line.set_result, os.read(sys.stdin.fileno(), 1024).decode(errors="replace"))

    threading.Thread(target=read, daemon=True).start()
    return line


@contextmanager
def _worker(folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A process that gets SIGKILL when the block ends."""
    command = [sys.executable, "-m", "bide", "worker", f"{shop.__name__}:engine"]
    env = {**os.environ, "BIDE_HOME": str(folder / "home"), "BIDE_CODEC": ""}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, env=env, stdin=quiet, stdout=quiet, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def _while_alive(worker: subprocess.Popen[bytes], work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=0.5))[0]:
            if worker.poll() is not None:
                raise BideError(f"The demo's worker ended by itself, with exit status {worker.returncode}.")
        return task.result()
    finally:
        task.cancel()


def _refunds(folder: Path) -> list[str]:
    ledger = folder / shop.LEDGER
    return ledger.read_text(encoding="utf-8").splitlines() if ledger.exists() else []


def _step(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
