"""The benchmarks run at tiny sizes, do the work that they time, and fill the docs page."""

import json
import subprocess
import sys

import pytest

from benchmarks import model
from benchmarks.rig import ROOT
from benchmarks.script import Script, record


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def bench(results, *arguments):
    done = python("benchmarks", "--tiny", "--results", results, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(results.read_text())


def test_a_race_is_merged_into_the_results_and_drawn(tmp_path):
    results, page = tmp_path / "results.json", tmp_path / "performance.md"
    older = {"date": "2027-01-01", "hardware": "a box", "versions": {}, "figures": []}
    results.write_text(json.dumps({"width.inbox": older}))
    cases = bench(results, "race.long", "--entrants", "bare-confirm-http,bide", "--rounds", "1")

    assert cases["width.inbox"] == older
    history = {each["label"]: each["value"] for each in cases["race.long"]["figures"] if "history" in each["unit"]}
    assert 4 < history["bare-confirm-http"] < history["bide"]  # Each step holds a result of 4 KB.

    page.write_text("Before\n<!-- bench race -->\nstale\n<!-- /bench -->\n<!-- bench machine --><!-- /bench -->\nAfter")
    assert python("benchmarks.render", results, page).stderr == ""
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter") and "stale" not in text
    assert "| bare-confirm-http |" in text and "a box" in text
    assert (tmp_path / "images/performance.png").read_bytes().startswith(b"\x89PNG")


def test_features_are_measured_at_two_sizes(tmp_path):
    names = ["scale.session", "scale.streaming", "width.first_token", "width.late_reader", "width.large_values"]
    cases = bench(tmp_path / "results.json", *names, "--via", "python,http")

    assert list(cases) == names
    _, history, store, _ = cases["scale.session"]["figures"]
    assert history["value"] > 500 < store["value"]  # Each holds every answer.
    events = cases["scale.streaming"]["figures"][0]
    assert events["value"] == events["reference"] > 0
    assert [(each["label"], each["against"]) for each in cases["width.late_reader"]["figures"]] == [
        ("Read the events of 10 steps (Python)", "at 1"),
        ("Read the events of 10 steps (HTTP)", "at 1"),
    ]


def conversation(*results, script=None):
    opening = {"role": "user", "content": (script or Script(steps=3, size=10)).prompt("Größe")}
    return [opening, *({"role": "tool", "content": each} for each in results)]


@pytest.mark.parametrize(
    "messages",
    [
        conversation(record(1, 10)),
        conversation(record(0, 9)),
        conversation(record(1, 10), record(0, 10)),
        conversation(script=Script(earlier=1)),
        [{"role": "user", "content": Script().prompt("whole")[:-1]}],
    ],
    ids=["dropped", "cut", "reordered", "a turn left out", "a message cut"],
)
def test_an_engine_cannot_win_by_sending_less(messages):
    with pytest.raises(ValueError):
        model.checked(messages)


def test_the_model_that_remembers_reads_what_was_sent():
    parse = model.Remembering()
    for results in ([], ["a]"], ["a]"], ["a]", "東京"], ["b", "東京"], []):
        messages = conversation(*results)
        body = json.dumps({"messages": messages, "tools": []}, ensure_ascii=False).encode()
        assert parse(body)["messages"] == messages
