"""Keep a connection to an MCP server open, and tell a call that was never sent from one whose outcome is unknown."""

import asyncio
import contextvars
import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from bide.agents.mcp_address import Address
from bide.agents.tools import OutcomeUnknown
from bide.core.data import clip
from bide.core.errors import BideError, ConfigurationError, ToolError, UnavailableError
from bide.core.limits import MAX_VALUE_BYTES

logger = logging.getLogger("bide")

# Long enough for npx or uvx to download the server first.
_START_TIMEOUT = 90
_LIST_TIMEOUT = 20
_MAX_PAGES = 1_000
_NOT_ACCEPTED = {types.INVALID_PARAMS, types.METHOD_NOT_FOUND}
_TURNED_AWAY = {401, 403, 407, 413, 429}
_ROOT_TYPES: dict[str, type] = {"properties": dict, "required": list}


class _TurnedAway(httpx2.RequestError):
    """The SDK reports every HTTP status as one and the same error, but passes a network error on as the cause."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


class Line:
    """One event loop's way to a server: the current connection, and earlier ones that still carry calls."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._links: list[_Link] = []
        self._listing: asyncio.Task[_Link] | None = None
        self._has_worked = False

    async def tools(self, *, fresh: bool) -> list[types.Tool]:
        """Listing them again also shows that the server is still there. A call in flight shows as much."""
        link = self._current()
        return (link if link and link.callers and not fresh else await self._listed()).tools

    async def call(self, name: str, arguments: dict[str, Any], key: str) -> types.CallToolResult:
        for _ in range(2):
            try:
                link = self._current()
                link = link if link and link.tools else await self._listed()
            except BideError as error:
                raise ToolError(f"The call was not sent. {error}") from None
            meta = cast(Any, {"bide/idempotencyKey": key})
            try:
                with link.carrying():
                    return await link.client.call_tool(name, arguments, meta=meta)
            except MCPError as error:
                cause = error.__cause__
                if isinstance(cause, _TurnedAway) or (error.code in _NOT_ACCEPTED and type(error) is MCPError):
                    raise ToolError(f"{self.address} refused the call: {self._reason(error)}") from None
                if not isinstance(error, SessionNotFoundError) and not _never_connected(cause):
                    raise self._unknown(error) from None
                link.retire()
        raise ToolError(f"The call was not sent: {self.address} keeps dropping its connection.")

    async def close(self) -> None:
        """Another engine on this loop may have calls in flight. Their connection then ends when they do."""
        links = list(self._links)
        for link in links:
            link.retire()
        ending = [link.task for link in links if all(caller.cancelling() for caller in link.callers)]
        if ending:
            await asyncio.wait(ending)

    def _current(self) -> "_Link | None":
        self._links = [link for link in self._links if not link.task.done()]
        return next((link for link in self._links if not link.retired), None)

    async def _listed(self) -> "_Link":
        """Callers share one attempt, which goes on if they stop waiting, so a slow start is never begun twice."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list(), context=contextvars.Context())
            self._listing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._listing)

    async def _list(self) -> "_Link":
        if link := self._current():
            with suppress(Exception):
                return await link.list()
            link.retire()
        link = _Link(self.address)
        self._links.append(link)
        try:
            await link.opened()
            await link.list()
        except Exception as error:
            closed_by_us = link.retired and not link.failure
            link.retire()
            raise self._unreachable(error, closed_by_us) from None
        self._has_worked = True
        return link

    def _unknown(self, error: MCPError) -> OutcomeUnknown:
        if isinstance(error, ConnectionClosedError):
            return OutcomeUnknown(f"the connection to {self.address} was lost")
        return OutcomeUnknown(f"{self.address} failed midway ({self._reason(error)})")

    def _unreachable(self, error: Exception, closed_by_us: bool) -> BideError:
        """What waiting cannot mend is a ConfigurationError, which fails a new run at once."""
        address, cause = self.address, error.__cause__
        if address.command and isinstance(error, OSError) and not isinstance(error, TimeoutError):
            return ConfigurationError(
                f"{address} cannot be started: {error.strerror}. Check that the worker has the program and its cwd=, "
                "and that the program's arguments are in args=."
            )
        if isinstance(cause, _TurnedAway) and cause.status != 429:
            return ConfigurationError(f"{address} answered {cause}. Check the credentials in its headers=.")
        dropped = isinstance(error, ConnectionClosedError)
        if closed_by_us or self._has_worked or isinstance(error, TimeoutError):
            lasting = False
        elif address.command:
            lasting = True
        else:
            lasting = not dropped and not (isinstance(error, MCPError) and error.code == types.INTERNAL_ERROR)
        remedy = (
            "Check its args= and env=. What it printed is on the worker's stderr."
            if address.command
            else "Check that it is up, and that url= is its streamable HTTP endpoint."
        )
        reason = "it exited" if dropped and address.command else self._reason(error)
        return (ConfigurationError if lasting else UnavailableError)(f"{address} gave no tools: {reason}. {remedy}")

    def _reason(self, error: BaseException) -> str:
        cause = error.__cause__
        if isinstance(cause, httpx2.RequestError):
            return str(cause) if isinstance(cause, _TurnedAway) else type(cause).__name__
        if isinstance(error, MCPError):
            return clip(self.address.hide_in_error(error.message), 2_000)
        if isinstance(error, TimeoutError):
            return "it did not answer in time"
        logger.error("%s failed: %s", self.address, self.address.hide_in_error(str(error)))
        return f"{type(error).__name__}, of which the worker's log has the details"


class _Link:
    """One connection. The SDK must be entered and left by one task, so each has a task that does nothing else."""

    client: Client

    def __init__(self, address: Address) -> None:
        self.tools: list[types.Tool] = []
        self.callers: set[asyncio.Task[Any]] = set()
        self.retired = False
        self.failure: Exception | None = None
        self._address = address
        self._settled, self._unwanted = asyncio.Event(), asyncio.Event()
        # Cancelling the task itself could cut short the SDK's ending of the process.
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._hold())

    async def opened(self) -> None:
        await asyncio.wait_for(self._settled.wait(), _START_TIMEOUT)
        if self.failure or self.retired:
            raise self.failure or ConnectionClosedError(types.CONNECTION_CLOSED, "Connection closed")

    async def list(self) -> "_Link":
        tools: list[types.Tool] = []
        cursors: list[str | None] = [None]
        while len(cursors) <= _MAX_PAGES:
            async with asyncio.timeout(_LIST_TIMEOUT):
                page = await self.client.list_tools(cursor=cursors[-1])
            tools += page.tools
            if not page.next_cursor or page.next_cursor in cursors:
                self.tools = tools
                return self
            cursors.append(page.next_cursor)
        raise MCPError(types.INVALID_REQUEST, f"its list has more than {_MAX_PAGES} pages")

    @contextmanager
    def carrying(self) -> Iterator[None]:
        caller = asyncio.current_task()
        assert caller is not None
        self.callers.add(caller)
        try:
            yield
        finally:
            self.callers.discard(caller)
            if self.retired:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and end once the last has."""
        self.retired = True
        if not self._settled.is_set():
            self._scope.cancel()
        if not self.callers:
            self._unwanted.set()

    async def _hold(self) -> None:
        transport = self._http() if self._address.url else self._stdio()
        try:
            with self._scope:
                # A result that misses its own schema still tells what the call did.
                client = Client(transport, cache=None, validate_tool_results=False, middleware=[_mend_schemas])
                async with client as self.client:
                    self._settled.set()
                    await self._unwanted.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.failure = error
        finally:
            self.retired = True
            self._settled.set()

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        address = self._address
        program = StdioServerParameters(command=address.command, args=address.args, env=address.env, cwd=address.cwd)
        into, relayed = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            """The SDK does not say when a server has exited, and a call after that would seem to have been sent."""
            with into, suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                async for message in read:
                    await into.send(message)
                self.failure = ConnectionClosedError(types.CONNECTION_CLOSED, "Connection closed")
                self.retire()

        # A notebook replaces sys.stderr with something that a process cannot inherit.
        async with (
            stdio_client(program, sys.__stderr__ or sys.stderr) as (read, write),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(relay)
            with relayed:
                yield relayed, write
            tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        http = httpx2.AsyncClient(
            headers=self._address.headers,
            timeout=httpx2.Timeout(None, connect=10),  # A call has its tool's timeout.
            # An idle connection is dropped before a server would, since a call that meets its closing is in doubt.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
            event_hooks={"response": [_check_status]},
        )
        transport = streamable_http_client(
            self._address.url, http_client=http, max_sse_event_size=MAX_VALUE_BYTES, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams


async def _mend_schemas(message: Any, call_next: Any) -> Any:
    """The SDK refuses a server's whole list over one tool whose schema is not plainly an object's."""
    result = await call_next(message)
    for tool in result.get("tools") or () if message.method == "tools/list" else ():
        given = tool.get("inputSchema") if isinstance(tool.get("inputSchema"), dict) else {}
        kept = {key: value for key, value in given.items() if isinstance(value, _ROOT_TYPES.get(key, object))}
        tool.update(inputSchema={**kept, "type": "object"})
        tool.pop("outputSchema", None)
    return result


async def _check_status(response: httpx2.Response) -> None:
    request = response.request
    # A server of an older protocol may answer the SDK's first probe with any status at all.
    is_probe = request.headers.get("mcp-method") == "server/discover"
    if request.method == "POST" and response.status_code in _TURNED_AWAY and not is_probe:
        raise _TurnedAway(response.status_code)


def _never_connected(cause: BaseException | None) -> bool:
    """A failure to connect may also come from the SDK's try to rejoin a call that was sent, which is a GET."""
    return isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"
