"""Find the deployment that a command is about."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from temporalio.envconfig import ClientConfig

from bide.cli.loading import load_codec
from bide.client.engine import Engine
from bide.core.errors import ConfigurationError
from bide.worker.embedded import default_home, has_server_data


@asynccontextmanager
async def connected(address: str | None, home: str | None, codec: str | None, **options: Any) -> AsyncIterator[Engine]:
    """A client of the server that is named, or else of a local home's. It never creates a home."""
    if address and home:
        raise ConfigurationError("Give --address or --home, not both.")
    options["codec"] = await load_codec(codec)
    if address or (not home and _is_server_named()):
        engine = Engine(address=address, **options)
    elif has_server_data(folder := default_home(home)):
        engine = Engine.local(home=folder, **options)
    else:
        raise ConfigurationError(
            f"No Temporal server is named, and {folder} holds no local runs. Set TEMPORAL_ADDRESS or --address for a "
            "server, or BIDE_HOME or --home for a local home. `bide dev MODULE:ATTR` makes one."
        )
    async with engine:
        yield engine


def _is_server_named() -> bool:
    with suppress(RuntimeError):  # Settings that cannot be read name one too, and the Engine says what is wrong.
        return bool((ClientConfig.load_client_connect_config().get("target_host") or "").strip())
    return True
