"""What earlier releases stored still replays, opens and finishes under this code."""

import json
import tarfile
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from bide import Engine
from bide.worker.thread import WORKFLOWS
from tests.releases import LARGE, agents
from tests.site import listed

RELEASES = sorted((Path(__file__).parent / "releases").glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def unpack(request, tmp_path):
    def unpack(name):
        with tarfile.open(request.param / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
        return tmp_path / name

    return unpack


def test_there_is_a_set_to_hold_this_code_against():
    assert RELEASES


async def test_stored_histories_replay(unpack, site):
    cases = sorted(unpack("histories").iterdir())
    assert len(cases) >= 30
    for case in cases:
        async with site.engine(store=f"sqlite:///{case / 'store.db'}") as engine:
            replayer = Replayer(workflows=WORKFLOWS, data_converter=engine.client.data_converter, build_id="replay")
            for run_id, history in json.loads((case / "histories.json").read_text()):
                await replayer.replay_workflow(WorkflowHistory.from_json(run_id, history))


async def test_a_stored_home_opens_whole_and_its_runs_finish(unpack):
    async def finish(run):
        while interrupts := (await run.wait()).interrupts:
            await run.resume(interrupts[0].id, value="the buyer" if interrupts[0].answer_schema else None)
        return (await run.result()).content

    home = unpack("home")
    async with Engine.local(agents(), home=home) as engine:
        waiting = {each.run_id: each.reason for each in await listed(engine.pending())}
        assert waiting == {
            "parked": "Refund?",
            "parked-below": "Refund?",
            "half-answered": "To whom?",
            "rebuilt-later": "Refund?",
        }
        assert (await engine.get("finished").result()).tool_results[0].content == LARGE
        assert [each.type for each in await listed(engine.get("finished").events())] == [
            "tool_call",
            "tool_result",
            "text",
            "end",
        ]

        assert await finish(engine.get("parked")) == "refunded 5.0 at 42 to the buyer"
        assert await finish(engine.get("parked-below")) == "refunded 5.0 at 42 to the buyer"
        assert (await finish(engine.get("half-answered"))).endswith("refunded 3.0 at 42 to the buyer")
        await engine.get("failed").retry()
        assert await finish(engine.get("failed")) == LARGE[-100:]

        await engine.get("rebuilt-later").cancel()
        rebuilt = await engine.start("desk", prompts=[json.loads((home / "prompt.json").read_text())])
        assert await finish(rebuilt) == "refunded 5.0 at 42 to the buyer"

        assert (await engine.run("desk", "count", session="chat")).content == "11 messages"
        assert [each.content[0].text for each in await engine.session("chat").prompts()] == [
            "read",
            LARGE,
            "refund",
            "count",
        ]
