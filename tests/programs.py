"""Find the programs that tests need, and install the missing ones without root. Run it to fetch them ahead."""

import asyncio
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platformdirs import site_cache_path, user_cache_path

from bide.worker.binary import install, temporal_binary


def postgresql():
    """The folder of PostgreSQL's server programs."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else _from_conda_forge("postgresql", "16") / "bin"


def docker_compose():
    """Compose itself, which checks a file with no Docker engine."""
    return next(path for path in _from_conda_forge("docker-compose", "5.5.1").rglob("docker-compose") if path.is_file())


def chromium():
    """The machine's browser, for Playwright's `executable_path`. None means the one that Playwright installs."""
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


def _from_conda_forge(package, version):
    # Root runs PostgreSQL as nobody, who cannot read root's home.
    cache = site_cache_path("bide") if os.geteuid() == 0 else user_cache_path("bide")
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
        return thread.submit(asyncio.run, install(package, version, cache)).result()


if __name__ == "__main__":
    asyncio.run(temporal_binary())
    postgresql()
    docker_compose()
    if not chromium() and subprocess.call([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]):
        sys.exit("The browser tests need Chromium. Install it with your system's package manager, and run this again.")
