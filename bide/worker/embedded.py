"""The embedded Temporal server: one for each home, shared by all who open it, and stopped by the last to leave."""

import asyncio
import json
import os
import sqlite3
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client

from bide.core.errors import ConfigurationError
from bide.worker.binary import temporal_binary
from bide.worker.devserver import HOST, DevServer, free_port, is_free

RETENTION = timedelta(days=3650)
FOLDER = "embedded"
DATABASE = "temporal.db"

Ports = tuple[int | None, int | None]


@dataclass(frozen=True)
class Server:
    address: str
    ui_url: str
    store_url: str
    pid: int


def default_home(home: str | Path | None) -> Path:
    return Path(home or os.environ.get("BIDE_HOME", "").strip() or ".bide").expanduser().resolve()


def has_server_data(home: str | Path) -> bool:
    return (default_home(home) / FOLDER / DATABASE).exists()


@asynccontextmanager
async def embedded_server(home: Path, *, port: int | None = None, ui_port: int | None = None) -> AsyncIterator[Server]:
    """Join the home's server, starting it if need be. Ports that are not given are last time's, or any free ones."""
    asked = (port, ui_port)
    if any(each is not None and not 0 < each < 65_536 for each in asked) or (port and port == ui_port):
        raise ConfigurationError(f"The server's and the UI's ports are {asked}. Give two different ones, 1 to 65535.")
    folder = _make_private(default_home(home))
    # The system drops a lock when its process dies, so a holder that was killed does not count.
    hold = FileLock(folder / f"{uuid.uuid4().hex}.holder", thread_local=False)
    try:
        async with _turn(folder):
            server = await _join(folder, asked)
            hold.acquire()
        yield Server(
            address=f"{HOST}:{server.port}",
            ui_url=f"http://{HOST}:{server.ui_port}",
            store_url=f"sqlite:///{folder / 'store.db'}",
            pid=server.process.pid,
        )
    finally:
        hold.release()
        async with _turn(folder):
            if not _is_held(folder) and (last := DevServer.find(folder / DATABASE)):
                await last.stop()


def _make_private(home: Path) -> Path:
    folder = home / FOLDER
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A home that holds other things, such as a project's root, is not ours to hide.
        for each in (folder,) if any(home.iterdir()) else (home, folder):
            each.mkdir(mode=0o700, exist_ok=True)
            each.chmod(0o700)
            (each / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigurationError(
            f"bide cannot keep its data in {home}: {error.strerror}. Set home= or BIDE_HOME to a folder of your own."
        ) from None
    return folder


@asynccontextmanager
async def _turn(folder: Path) -> AsyncIterator[None]:
    """Only one at a time may join or leave."""
    lock = FileLock(folder / "turn.lock", thread_local=False)
    while not _take(lock):
        await asyncio.sleep(0.01)
    try:
        yield
    finally:
        lock.release()


def _take(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _is_held(folder: Path) -> bool:
    for path in folder.glob("*.holder"):
        if not _take(lock := FileLock(path)):
            return True
        lock.release()
        path.unlink(missing_ok=True)
    return False


async def _join(folder: Path, asked: Ports) -> DevServer:
    database = folder / DATABASE
    if server := DevServer.find(database):
        fits = asked[0] in (None, server.port) and asked[1] in (None, server.ui_port)
        if not fits and _is_held(folder):
            raise ConfigurationError(
                f"The embedded server of {folder.parent} is in use on port {server.port}, with its UI on "
                f"{server.ui_port}. Ask for those ports or for none, or stop the processes that use it."
            )
        # With no database, the home was deleted under a server that a killed holder left.
        if fits and database.exists() and await server.connect():
            return server
        await server.stop()
    binary = await temporal_binary()
    if not database.exists():
        await _create(binary, database)
    record = folder / "ports.json"
    server, _ = await _start(binary, database, asked, await _last_ports(record))
    record.write_text(json.dumps([server.port, server.ui_port]))
    return server


async def _create(binary: Path, database: Path) -> None:
    """Build the database aside, since the server never repairs one whose creation was cut short.

    Retention is set here too: on a live server, runs that end before its cache is refreshed would get 24 hours.
    """
    draft = database.with_name("draft.db")
    if left := DevServer.find(draft):
        await left.stop()
    for stale in (*draft.parent.glob("draft.*"), *database.parent.glob(f"{DATABASE}-*")):
        stale.unlink()
    server, client = await _start(binary, draft, (None, None), (None, None), durable=False)
    try:
        request = UpdateNamespaceRequest(namespace=client.namespace)
        request.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
        await client.workflow_service.update_namespace(request, retry=True)
    finally:
        await server.stop()
    with closing(sqlite3.connect(draft)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    draft.replace(database)
    draft.with_suffix(".log").unlink()


async def _last_ports(record: Path) -> Ports:
    """Last time's ports where they are free, so that waiting clients reconnect and links to the UI still work."""
    with suppress(OSError, ValueError, TypeError):
        port, ui_port = json.loads(record.read_text())
        for _ in range(50):  # A server that was killed just now takes a moment to let go.
            if is_free(port) and is_free(ui_port):
                break
            await asyncio.sleep(0.01)
        return port if is_free(port) else None, ui_port if is_free(ui_port) else None
    return None, None


async def _start(
    binary: Path, database: Path, asked: Ports, last: Ports, *, durable: bool = True
) -> tuple[DevServer, Client]:
    last = (None if last[0] in asked else last[0], None if last[1] in asked else last[1])
    # Another process can take a port, ours or one of the server's inner ones, between its choice and its use.
    for _ in range(3):
        for each in asked:
            if each and not is_free(each):
                raise ConfigurationError(
                    f"Port {each} is in use, or is not open to this user, so the embedded server cannot have it. "
                    "Stop what uses it, or ask for another port or for none."
                )
        port = asked[0] or last[0] or free_port(besides=asked[1] or last[1])
        ui_port = asked[1] or last[1] or free_port(besides=port)
        server = DevServer.start(binary, database, port, ui_port, durable=durable)
        client = None
        try:
            if client := await server.connect():
                return server, client
        finally:
            if client is None:
                await server.stop()
        if not (is_free(port) and is_free(ui_port)):
            last = (None, None)
    raise server.failure("ended as it started")
