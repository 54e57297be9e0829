"""bide as its users get it: in a fresh environment outside the checkout, with only what it declares."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.site import ROOT
from tests.test_cli import bare_env

HEAVY = {"openai", "anthropic", "sqlalchemy", "sqlite3", "psycopg", "fastapi", "starlette", "uvicorn", "aiohttp"}
ENDING = "Status: completed\nRefunds in the ledger: 1 (250 euros on order '7')\n"


def shell(folder, *command):
    env = bare_env(UV_SYSTEM_CERTS="1", PYTHONPATH="")
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(400)
def test_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    source, uv, programs = tmp_path / "source", find_uv_bin(), tmp_path / ".venv" / "bin"
    shutil.copytree(ROOT / "bide", source / "bide", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    shell(source, "git", "init")
    shell(source, "git", "add", ".")
    shell(source, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m.")

    shell(source, uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    inbox = {path.relative_to(source).as_posix() for path in (source / "bide/web/inbox").rglob("*.*")}
    assert packed >= {"bide/py.typed", "bide/web/inbox/index.html", *inbox}

    shell(tmp_path, uv, "venv", "--python", sys.executable)
    install = (uv, "pip", "install", "--python", programs / "python")
    shell(tmp_path, *install, wheel)
    without_extras = shell(tmp_path, programs / "bide", "demo")
    assert "bide[web]" in without_extras and without_extras.endswith(ENDING)

    shell(tmp_path, uv, "pip", "uninstall", "--python", programs / "python", "bide")
    shell(tmp_path, *install, f"bide[web] @ git+{source.as_uri()}")
    with_inbox = shell(tmp_path, programs / "bide", "demo")
    assert "Inbox        http://127.0.0.1:" in with_inbox and with_inbox.endswith(ENDING)


def test_importing_bide_loads_no_provider_sdk_sql_driver_or_web_framework(tmp_path):
    code = "import sys; from bide import Agent, Engine, tool; print(*sys.modules)"
    loaded = set(shell(tmp_path, sys.executable, "-c", code).split())

    assert "bide.client.engine" in loaded
    assert loaded & HEAVY == set()
