"""`bide demo`, from a pipe and at a terminal."""

import json
import re
import signal
import urllib.request

import psutil
import pytest

from tests.site import until
from tests.test_cli import Command, bare_env


@pytest.fixture
async def demo(tmp_path):
    """Starts the demo. However that ends, none of its processes or files may be left."""
    # The demo keeps to its own server, whatever deployment the shell is set up for.
    env = bare_env(TMPDIR=str(tmp_path), TEMPORAL_NAMESPACE="other", BIDE_STORE="nonsense", BIDE_CODEC="no:such")
    started = []

    def start(**options):
        started.append(Command(["demo"], env, tmp_path, **options))
        return started[-1]

    yield start
    for command in started:
        command.close()
    left = [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(f"{tmp_path}/")]
    assert left == []
    assert list(tmp_path.iterdir()) == []


async def test_with_no_terminal_the_demo_approves_and_one_refund_is_made(demo):
    done = await demo().ended()

    assert (done.code, done.err) == (0, "")
    assert "scripted" in done.out
    first, second = re.findall(r"worker starts \(pid (\d+)\)", done.out)
    assert f"kill -9 {first}: the worker is dead (exit status -9)" in done.out
    assert first != second
    assert done.out.endswith("Status: completed\nRefunds in the ledger: 1 (250 euros on order '7')\n")


async def test_person_who_says_no_at_the_terminal_gets_no_refund(demo):
    command = demo(columns=120)
    await command.shows("[y/n]")
    command.type("maybe\n")
    await until(lambda: command.out.count("[y/n]") == 2)
    command.type(" No\n")
    done = await command.ended()

    assert done.code == 0
    assert done.out.endswith("Status: completed\nRefunds in the ledger: 0\n")


async def test_demo_goes_on_when_the_answer_comes_from_the_inbox(demo):
    command = demo(columns=120)
    await command.shows("[y/n]")
    ui, inbox = re.findall(r"http://\S+", command.out)[:2]
    urllib.request.urlopen(f"{ui}/api/v1/namespaces/default/workflows/refund-order-7").close()
    with urllib.request.urlopen(f"{inbox}runs/refund-order-7") as response:
        interrupt_id = json.load(response)["interrupts"][0]["id"]
    answer = urllib.request.Request(
        f"{inbox}runs/refund-order-7/interrupts/{interrupt_id}/resume",
        json.dumps({"arguments": {"amount": 80}}).encode(),
        {"content-type": "application/json"},
    )
    urllib.request.urlopen(answer).close()
    done = await command.ended()

    assert done.code == 0
    assert done.out.endswith("Refunds in the ledger: 1 (80 euros on order '7')\n")


async def test_ctrl_c_while_a_worker_is_up_leaves_nothing_behind(demo):
    command = demo(columns=120)
    await command.shows("1. A worker starts")
    command.process.send_signal(signal.SIGINT)
    command.process.send_signal(signal.SIGINT)
    done = await command.ended()

    assert (done.code, done.err) == (130, "")
