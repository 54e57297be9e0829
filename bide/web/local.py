"""Serve the inbox on this machine, to whoever has its link."""

import asyncio
import getpass
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from bide.client.engine import Engine
from bide.core.errors import ConfigurationError
from bide.web.access import OPTIONS, Access
from bide.web.app import create_app


@asynccontextmanager
async def serve_inbox(engine: Engine, *, port: int | None = None) -> AsyncIterator[str]:
    """Yields the link. The API is under it too, and answers are recorded under the name of this machine's user."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        name = "local"
    access = Access.admin(name, may_set=OPTIONS)
    # In the path, because a browser would send a cookie to every other port of this machine too.
    token = secrets.token_urlsafe(24)
    async with serve(_behind(token, create_app(engine, authorize=lambda _: access)), port) as address:
        yield f"{address}/{token}/"


@asynccontextmanager
async def serve(app: ASGIApp, port: int | None = None) -> AsyncIterator[str]:
    """Run an app on loopback, in this event loop. Yields its address."""
    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except (OSError, OverflowError) as error:
        raise ConfigurationError(f"The inbox cannot listen on port {port}: {error}. Choose another.") from None
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False)
    server = _Server(config)
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the program that this is a part of."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first, since uvicorn would wait for streams that never end."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        self.config.timeout_graceful_shutdown = 2
        await super().shutdown(sockets)


def _behind(token: str, app: ASGIApp) -> ASGIApp:
    mounted = Router([Mount(f"/{token}", app)])

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        # Any other name is a site that has pointed its DNS at this machine.
        is_local = Headers(scope=scope).get("host", "").partition(":")[0].lower() in ("127.0.0.1", "localhost")
        given = scope["path"].removeprefix("/").partition("/")[0]
        allowed = is_local and secrets.compare_digest(given.encode(), token.encode())
        refusal = PlainTextResponse("Open the link that bide printed when it started.", 403)
        await (mounted if allowed else refusal)(scope, receive, send)

    return gate
