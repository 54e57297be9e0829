"""The programs in examples/, run as a user would run them, against a loopback model."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.endpoint import Call, Says, calls
from tests.site import ROOT, until


@pytest.fixture
def python(endpoint, tmp_path):
    @contextmanager
    def python(*arguments, **env):
        env = {**os.environ, **endpoint.env, "BIDE_HOME": str(tmp_path / "home"), **env}
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.terminate()

    return python


def test_the_core_of_a_support_desk_takes_23_lines(python, endpoint):
    refunds = [
        Call("refund", {"order": order, "amount": amount}) for order, amount in (("7", 50), ("8", 250), ("9", 900))
    ]
    endpoint.script(calls("find_order", order="7"), Says(calls=refunds), calls("final_answer", refunded=250))
    with python("examples/desk_core.py") as process:
        assert (process.stdout.read(), process.wait()) == ("250.0\n", 0)
    results = [each.splitlines()[-1] for each in endpoint.requests[-1].results[1:]]
    assert results == ["Refunded 50.0", "Refunded 200.0", "Rejected: More than was paid"]
    assert len([line for line in (ROOT / "examples/desk_core.py").read_text().splitlines() if line]) <= 23


async def test_the_support_desk_streams_a_reply_and_waits_for_its_manager(python, endpoint):
    endpoint.script(Says("One moment.", [Call("refund", {"order": "7", "amount": 250})]), Says(["It is ", "refunded."]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    async def inbox():
        with suppress(httpx2.ConnectError):
            return await http.get("/approvals/interrupts", auth=manager)

    async def waiting():
        return (await inbox()).json()["items"]

    manager, customer = ("finance", "made-up"), {"Authorization": "Bearer demo-token"}
    with python("-m", "uvicorn", "examples.support_desk:app", "--port", port, MANAGER_PASSWORD="made-up"):
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            await until(inbox)
            assert (await http.get("/approvals/interrupts", auth=("finance", "wrong"))).status_code == 401
            chat = asyncio.create_task(http.post("/chat", json={"text": "Refund order 7"}, headers=customer))
            [interrupt] = await until(waiting)
            path = f"/approvals/runs/{interrupt['run_id']}/interrupts/{interrupt['id']}/resume"
            (await http.post(path, json={"arguments": {"amount": 120}}, auth=manager)).raise_for_status()
            assert (await chat).text == "One moment.\n[Waiting for a manager.]\nIt is refunded."
    assert endpoint.requests[-1].results[0].endswith("Refunded 120.0 euros.")


def test_the_research_agent_fans_out_to_subagents_that_use_mcp(python, endpoint):
    def script(request):
        if "researcher" in request.tools:
            parts = [Call("researcher", {"message": zone}) for zone in ("Africa/Nairobi", "Asia/Tokyo")]
            return (
                calls("final_answer", answer="Mornings", findings=request.results)
                if request.results
                else Says(calls=parts)
            )
        if request.results:
            return json.loads(request.results[0])["time_difference"]
        return calls("convert_time", source_timezone="UTC", time="09:00", target_timezone=request.transcript[0][1])

    endpoint.script(script)
    with python("examples/research.py", "When can we meet?") as process:
        assert json.load(process.stdout) == {"answer": "Mornings", "findings": ["+3.0h", "+9.0h"]}
        assert process.wait() == 0


async def test_a_schedule_reads_many_invoices_at_once(python, endpoint, tmp_path):
    def script(request):
        supplier, _, total = request.transcript[0][1].partition(" wants ")
        return calls("final_answer", supplier=supplier, due="2027-02-01", total=total)

    endpoint.script(script)
    folder = tmp_path / "inbox"
    folder.mkdir()
    for n in range(40):
        (folder / f"{n}.txt").write_text(f"\ufeffSupplier {n} wants {n}.5", encoding="utf-8")
    with python("examples/invoices.py", folder) as process:
        await until(lambda: sum(each.stat().st_size > 0 for each in folder.glob("*.json")) == 40)
    assert process.returncode == 0
    assert json.loads((folder / "7.txt.json").read_text()) == {
        "supplier": "Supplier 7",
        "due": "2027-02-01",
        "total": 7.5,
    }
    assert len(endpoint.requests) == 40
