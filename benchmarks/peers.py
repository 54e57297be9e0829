"""Give each peer a Python environment of its own, since their requirements conflict with each other's."""

import json
import os
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

REQUIREMENTS = {
    # The plugin fails on openai 3.77.
    "openai_agents": ["temporalio-openai-agents==1.1.0", "openai-agents==0.22.3", "openai==3.59.0"],
    "pydantic_ai": ["pydantic-ai-slim[openai,temporal]==2.85.0"],
    "langgraph": ["langgraph==1.3.6", "langchain==1.7.1", "langchain-openai", "langgraph-checkpoint-sqlite"],
}
_LIST = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"


def python_of(peer):
    """Its interpreter, or None if it cannot be installed. BIDE_BENCH_<PEER> may name a ready environment."""
    if ready := os.environ.get(f"BIDE_BENCH_{peer.upper()}"):
        return Path(ready).absolute() / "bin/python"
    folder = user_cache_path("bide") / "peers" / peer
    python, stamp, wanted = folder / "bin/python", folder / ".installed", " ".join(REQUIREMENTS[peer])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} into {folder}, once.", flush=True)
        try:
            for command in (
                [sys.executable, "-m", "venv", "--clear", folder],
                [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *REQUIREMENTS[peer]],
            ):
                subprocess.run(command, check=True)
        except subprocess.CalledProcessError:
            print(f"Skipping {peer}, which could not be installed.", flush=True)
            return None
        stamp.write_text(wanted)
    return python


def versions(peer, python):
    installed = json.loads(subprocess.check_output([python, "-c", _LIST]))
    names = [each.partition("=")[0].partition("[")[0] for each in REQUIREMENTS[peer]]
    return {name: installed.get(name) for name in [*names, "temporalio", "openai"] if name in installed}
