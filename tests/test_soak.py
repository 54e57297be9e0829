"""The short form of `make soak`: the promises hold under faults, and the soak notices when they do not."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.site import ROOT
from tests.soak import checks
from tests.soak.cluster import FAULTS


@pytest.fixture
def soak(tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "tests.soak", "--patience=90", *options]
        environment = {**os.environ, "SOAK_OF": str(tmp_path)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        folder = re.search("Working in (.*)", done.stderr)[1]
        assert left_behind(tmp_path, folder) == []
        return done, folder

    return run


def left_behind(tmp_path, folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("SOAK_OF") == str(tmp_path) or process.cwd().startswith(folder):
                found.append(process)
    return psutil.wait_procs(found, timeout=5)[1]


def count(name, summary):
    return int(re.search(rf"{name}:? (\d+)", summary)[1])


def test_the_promises_hold_through_every_kind_of_fault(soak):
    done, _ = soak("--runs=32", f"--faults={len(FAULTS)}", "--seed=2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (count("Runs", done.stdout), count("Breaches", done.stdout)) == (32, 0)
    assert all(count(each, done.stdout) for each in (*FAULTS, "effects", "answers won", "histories replayed"))


def test_the_soak_catches_workers_that_break_the_promises(soak):
    # This seed's first runs hold a tool that raises, a rejection, an edit and a session.
    done, folder = soak("--runs=8", "--faults=0", "--seed=296", "--sabotage")
    assert done.returncode == 1, done.stdout + done.stderr
    for promise in (checks.REPEATED, checks.UNAPPROVED, checks.ANSWER, checks.SESSION):
        offender = re.search(rf"^(run-\d+): {promise}: ", done.stdout, re.MULTILINE)
        assert offender, done.stdout
        assert list(Path(folder).glob(f"{offender[1]}.*.json"))
    shutil.rmtree(folder)
