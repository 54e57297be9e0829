"""Keep a working connection to an MCP server, and send a call on a new one only if it never arrived."""

import asyncio
import contextvars
from contextlib import suppress
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import ConnectionClosedError

from bide.agents import mcp_failures as failures
from bide.agents.mcp_address import Address
from bide.agents.mcp_connection import Connection
from bide.core.errors import BideError, ToolError


class Pool:
    """One event loop's connections to a server: the current one, and earlier ones that still carry calls."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._connections: list[Connection] = []
        self._listing: asyncio.Task[Connection] | None = None
        self._has_worked = False

    async def tools(self, *, fresh: bool) -> list[types.Tool]:
        """Listing them again also shows that the server is still there. A call in flight shows as much."""
        current = self._current()
        return (current if current and current.callers and not fresh else await self._listed()).tools

    async def call(self, name: str, arguments: dict[str, Any], key: str) -> types.CallToolResult:
        for _ in range(2):
            try:
                current = self._current()
                connection = current if current and current.tools else await self._listed()
            except BideError as error:
                raise ToolError(f"The call was not sent. {error}") from None
            try:
                return await connection.call(name, arguments, key)
            except Exception as error:
                if not failures.never_arrived(error):
                    raise failures.of_call(self.address, error) from None
                connection.retire()
        raise ToolError(f"The call was not sent: {self.address} keeps dropping its connection.")

    async def close(self) -> None:
        """Another engine on this loop may have calls in flight. Their connection then ends when they do."""
        for each in self._connections:
            each.retire()
        ending = [each.task for each in self._connections if all(caller.cancelling() for caller in each.callers)]
        if ending:
            await asyncio.wait(ending)

    def _current(self) -> Connection | None:
        self._connections = [each for each in self._connections if not each.task.done()]
        return next((each for each in self._connections if not each.retired), None)

    async def _listed(self) -> Connection:
        """Callers share one attempt, which goes on if they stop waiting, so a slow start is never begun twice."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list(), context=contextvars.Context())
            # Otherwise asyncio logs the error of an attempt that nobody waits for any more.
            self._listing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._listing)

    async def _list(self) -> Connection:
        if current := self._current():
            with suppress(Exception):
                await current.list_tools()
                return current
            current.retire()
        return await self._connect(probe=True)

    async def _connect(self, *, probe: bool) -> Connection:
        connection = Connection(self.address, probe=probe)
        self._connections.append(connection)
        try:
            await connection.opened()
            await connection.list_tools()
        except Exception as error:
            closed_by_us = connection.retired and not connection.failure
            connection.retire()
            # Programs built on some older SDKs exit when they are asked which versions of the protocol they speak.
            if probe and self.address.command and isinstance(error, ConnectionClosedError) and not closed_by_us:
                return await self._connect(probe=False)
            raise failures.of_listing(self.address, error, passing=closed_by_us or self._has_worked) from None
        self._has_worked = True
        return connection
