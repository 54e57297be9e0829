"""Keep each case's latest figures in a JSON file, with the machine and the versions that gave them."""

import json
import os
import platform
import subprocess
import traceback
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.figures import Figure, by_entrant, markdown


class Results:
    def __init__(self, path, temporal, options):
        self._path, self._options = path, {"seed": options.seed, "tiny": options.tiny}
        self.failed = []
        self.versions = {
            "python": platform.python_version(),
            **{name: version(name) for name in ("bide", "temporalio", "openai")},
            "server": subprocess.check_output([temporal, "--version"], text=True).strip(),
        }

    def add(self, name, figures, **more):
        """Replaces that case and keeps the others."""
        if name.startswith("race."):
            print(f"\n{name}\n{markdown(by_entrant(figures))}", flush=True)
        cases = json.loads(self._path.read_text()) if self._path.exists() else {}
        cases[name] = {
            "date": date.today().isoformat(),
            "hardware": _hardware(),
            "versions": self.versions,
            **self._options,
            "figures": [each._asdict() for each in figures],
            **more,
        }
        rounded = json.loads(json.dumps(cases), parse_float=lambda text: float(f"{float(text):.5g}"))
        self._path.write_text(json.dumps(rounded, indent=1) + "\n")

    def note_failure(self, name):
        """Report the exception being handled. One failure does not cost the other figures of a long run."""
        traceback.print_exc()
        self.failed.append(name)


def load(path):
    cases = json.loads(path.read_text())
    return {name: {**case, "figures": [Figure(**each) for each in case["figures"]]} for name, case in cases.items()}


def _hardware():
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, {platform.system()}"
