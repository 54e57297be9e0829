"""Find the deployment that a command is about, and run the command as its client."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

from temporalio.envconfig import ClientConfig

from bide.cli.exits import finish
from bide.cli.loading import load_codec
from bide.client.engine import Engine
from bide.core.errors import ConfigurationError


def as_client(
    work: Callable[..., Awaitable[int | None]],
    *,
    address: str | None,
    home: str | None,
    store: str | None,
    codec: str | None,
    task_queue: str = "bide",
    **options: Any,
) -> NoReturn:
    """`work` gets an open engine and the other options, and may return an exit code."""

    async def command() -> int | None:
        async with _engine(address, home, store=store, codec=await load_codec(codec), task_queue=task_queue) as engine:
            return await work(engine, **options)

    finish(command())


def _engine(address: str | None, home: str | None, **settings: Any) -> Engine:
    """A client of the server that is named, or else of a local home's. It never creates a home."""
    if address and home:
        raise ConfigurationError("Give --address or --home, not both.")
    if address or (not home and _is_server_named()):
        return Engine(address=address, **settings)
    from bide.worker.embedded import default_home, has_server_data  # Slow to import, and no use with a named server.

    if not has_server_data(folder := default_home(home)):
        raise ConfigurationError(
            f"No Temporal server is named, and {folder} holds no local runs. Run this in the folder where you ran "
            "`bide dev MODULE:ATTR`, or set BIDE_HOME or --home. For a server, set TEMPORAL_ADDRESS or --address."
        )
    return Engine.local(home=folder, **settings)


def _is_server_named() -> bool:
    with suppress(RuntimeError):  # Settings that cannot be read name one too, and the Engine says what is wrong.
        return bool((ClientConfig.load_client_connect_config().get("target_host") or "").strip())
    return True
