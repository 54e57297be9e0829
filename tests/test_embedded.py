"""The embedded Temporal server, shared by real processes that are killed for real."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from bide.core.errors import ConfigurationError, UnavailableError
from bide.core.visibility import KEYS
from bide.worker import binary
from bide.worker.devserver import free_port
from bide.worker.embedded import default_home, embedded_server, has_server_data

HOLDER = """
import asyncio, sys
from bide.worker.embedded import embedded_server
async def main():
    async with embedded_server(sys.argv[1]) as server:
        print(server.pid, flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


def servers_of(home):
    processes = psutil.process_iter(["cmdline", "cwd"])
    return [
        each
        for each in processes
        if "start-dev" in (each.info["cmdline"] or []) and f"{home}/" in (each.info["cwd"] or "")
    ]


@pytest.fixture
def home(tmp_path):
    home = tmp_path.resolve() / "my home"
    yield home
    left = servers_of(home)
    for server in left:
        server.kill()
    assert left == []


@pytest.fixture
def hold(home):
    """Open the home in another process, in a terminal session of its own."""
    holders = []

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        holders.append(subprocess.Popen([sys.executable, "-c", HOLDER, home], start_new_session=True, **pipes))
        return holders[-1]

    yield start
    for holder in holders:
        holder.kill()
        holder.communicate()


async def park(server, id="run"):
    client = await Client.connect(server.address)
    return await client.start_workflow("Parked", id=id, task_queue="nobody")


async def status(server, id="run"):
    client = await Client.connect(server.address)
    return (await client.get_workflow_handle(id).describe()).status.name


def port_of(address):
    return int(address.rpartition(":")[2])


async def test_a_new_home_gets_a_private_server_that_keeps_runs_for_years(home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "canary")
    assert not has_server_data(home)
    async with embedded_server(home) as server:
        client = await Client.connect(server.address)
        config = (
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
        ).config
        assert config.workflow_execution_retention_ttl.ToTimedelta().days == 3650
        assert set(config.custom_search_attribute_aliases.values()) >= {key.name for key in KEYS}
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.ui_url) as page:
            assert b"<html" in page.read()
        process = psutil.Process(server.pid)
        assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        assert "canary" not in process.environ().values()
        assert server.store_url.startswith(f"sqlite:///{home}/")
    assert has_server_data(home)
    assert home.stat().st_mode & 0o777 == 0o700
    assert (home / ".gitignore").read_text() == "*\n"


async def test_a_projects_root_as_home_keeps_its_mode_and_its_files_in_git(home):
    subprocess.run(["git", "init", "-q", home], check=True)
    (home / "app.py").touch()
    home.chmod(0o755)
    async with embedded_server(home):
        assert subprocess.check_output(["git", "status", "--short"], cwd=home, text=True) == "?? app.py\n"
    assert home.stat().st_mode & 0o777 == 0o755
    assert {path.parent.stat().st_mode & 0o777 for path in home.rglob("*.db")} == {0o700}


def test_home_is_the_argument_then_the_variable_then_a_folder_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.setenv("BIDE_HOME", " ~/data\r\n")
    assert default_home("given") == tmp_path / "given"
    assert default_home(None) == tmp_path / "me/data"
    monkeypatch.setenv("BIDE_HOME", "")
    assert default_home(None) == tmp_path / ".bide"


async def test_all_who_open_a_home_at_once_share_a_server_and_the_last_to_leave_stops_it(home, hold):
    holders = [hold(), hold()]
    async with embedded_server(home) as server:
        async with embedded_server(home) as second:
            assert second == server
        assert [int(holder.stdout.readline()) for holder in holders] == [server.pid] * 2
        await park(server)
    os.killpg(holders[0].pid, signal.SIGINT)
    holders[0].wait()
    assert await status(server) == "RUNNING"
    os.killpg(holders[1].pid, signal.SIGINT)
    holders[1].wait()
    assert servers_of(home) == []


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_the_server_outlives_its_starter_while_others_use_it(home, hold, how):
    starter = hold()
    pid = int(starter.stdout.readline())
    async with embedded_server(home) as server:
        os.killpg(starter.pid, how)
        starter.wait()
        await park(server)
        assert (server.pid, await status(server)) == (pid, "RUNNING")


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_server_left_by_a_killed_holder_is_adopted_unless_its_home_was_deleted(home, hold, deleted):
    holder = hold()
    pid = int(holder.stdout.readline())
    holder.kill()
    holder.wait()
    if deleted:
        shutil.rmtree(home)
    async with embedded_server(home) as server:
        assert (server.pid == pid) is not deleted
        assert [each.pid for each in servers_of(home)] == [server.pid]


async def test_a_killed_server_comes_back_on_its_ports_with_its_runs(home):
    async with embedded_server(home) as first:
        handle = await park(first)
        os.kill(first.pid, signal.SIGKILL)
        async with embedded_server(home) as second:
            assert (second.address, second.ui_url) == (first.address, first.ui_url)
            assert second.pid != first.pid
        # The first holder is still here, so the new server stays, and its old client finds it.
        assert (await handle.describe()).status.name == "RUNNING"


async def test_another_homes_server_on_our_old_port_is_not_taken_for_ours(home):
    async with embedded_server(home / "a") as before:
        await park(before)
    async with embedded_server(home / "b", port=port_of(before.address)) as stranger:
        async with embedded_server(home / "a") as after:
            assert after.address != stranger.address
            assert after.ui_url == before.ui_url
            assert await status(after) == "RUNNING"
        await park(stranger)


@pytest.mark.parametrize("option", ["port", "ui_port"])
async def test_a_port_that_was_asked_for_is_used_or_refused(home, option):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConfigurationError, match=f"Port {port} is in use"):
        async with embedded_server(home, **{option: port}):
            pass
    async with embedded_server(home, **{option: port}) as server:
        assert port_of(server.address if option == "port" else server.ui_url) == port
        for other, said in [(free_port(), f"in use on port.*{port}"), (70_000, "1 to 65535")]:
            with pytest.raises(ConfigurationError, match=said):
                async with embedded_server(home, **{option: other}):
                    pass
        await park(server)


@pytest.mark.parametrize("server_too", [False, True])
async def test_a_kill_during_the_first_start_leaves_a_home_that_opens(home, hold, server_too):
    holder = hold()
    while not any(home.rglob("*.db")):
        await asyncio.sleep(0.001)
    holder.kill()
    for process in servers_of(home) if server_too else []:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    async with embedded_server(home) as server:
        await park(server)
        assert [each.pid for each in servers_of(home)] == [server.pid]


async def test_a_cancelled_start_leaves_no_server(home):
    starting = asyncio.create_task(embedded_server(home).__aenter__())
    while not servers_of(home):
        await asyncio.sleep(0.001)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()
    assert servers_of(home) == []


async def test_a_bad_home_or_program_is_named(home, tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    broken.write_text("#!/bin/sh\necho 'unknown flag'\n")
    broken.chmod(0o700)
    for where, program, error, said in [
        (broken, broken, ConfigurationError, "BIDE_HOME"),
        (home, tmp_path / "absent", ConfigurationError, "BIDE_TEMPORAL_BIN"),
        (home, broken, UnavailableError, "unknown flag"),
    ]:
        monkeypatch.setenv("BIDE_TEMPORAL_BIN", str(program))
        with pytest.raises(error, match=said):
            async with embedded_server(where):
                pass


async def test_a_failed_install_says_what_to_do_and_the_next_ones_download_once(tmp_path, monkeypatch, capsys):
    downloads = []

    async def download(spec, prefix, _):
        downloads.append(spec)
        (prefix / "bin").mkdir(parents=True)
        await asyncio.sleep(0)
        if len(downloads) == 1:
            raise OSError("connection lost")
        (prefix / "bin/temporal").touch()

    monkeypatch.delenv("BIDE_TEMPORAL_BIN", raising=False)
    monkeypatch.setattr(binary, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(binary, "_download", download)
    with pytest.raises(UnavailableError, match=r"connection lost.*conda\.anaconda\.org.*BIDE_TEMPORAL_BIN"):
        await binary.temporal_binary()
    found = await asyncio.gather(*(binary.temporal_binary() for _ in range(3)))
    assert set(found) == {tmp_path / "temporalio-cli-1.7.0/bin/temporal"}
    assert len(downloads) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Installing temporalio-cli")) == ("", 2)
