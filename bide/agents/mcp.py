"""An MCP server as a source of tools: which of them are offered, under what names and with what safeguards."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Unpack

from bide.agents.mcp_address import Address
from bide.agents.mcp_tool import MCPTool
from bide.agents.toolkits import distinct
from bide.agents.tools import AnyTool, Options, Policy, ToolSource
from bide.core.data import clip
from bide.core.errors import ConfigurationError, UnavailableError

if TYPE_CHECKING:
    from bide.agents.mcp_pool import Pool


class MCPServer(ToolSource):
    """Put it in an agent's `tools=`. A worker connects on first use, and again whenever the connection is lost.

    Args:
        command: The program to run, with `args`, `env` and `cwd`, and to speak to over stdio.
        url: Instead of a program, a streamable HTTP endpoint, with `headers`.
        name: What errors call the server. By default, its program or its host.
        only: The tools to offer. By default, all.
        per_tool: By tool name, options that replace the server's.
        **options: Those of `@tool`, for every tool of the server.
    """

    def __init__(
        self,
        command: str | PathLike[str] | None = None,
        args: Sequence[str | PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
        only: Iterable[str] | None = None,
        per_tool: Mapping[str, Options] | None = None,
        **options: Unpack[Options],
    ) -> None:
        try:
            from bide.agents.mcp_pool import Pool
        except ImportError:
            raise ConfigurationError("MCPServer needs the MCP SDK. Install bide with its extra, bide[mcp].") from None
        self._address = address = Address.of(command, args, env, cwd, url, headers, name)
        self._only = None if only is None else {only} if isinstance(only, str) else set(only)
        per_tool = per_tool or {}
        if not isinstance(per_tool, Mapping) or not all(isinstance(each, Mapping) for each in per_tool.values()):
            raise ConfigurationError(f'{address}: per_tool= maps names to options, as in {{"pay": {{"timeout": 9}}}}.')
        self._policy = Policy.of(f"* of {address}", options)
        self._policies = {tool: Policy.of(tool, {**options, **own}) for tool, own in per_tool.items()}
        self._new_pool = partial(Pool, address)
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}

    def __repr__(self) -> str:
        return f"MCPServer({self._address.name!r})"

    async def tools(self, *, fresh: bool) -> Mapping[str, AnyTool]:
        pool = self._pool()
        try:
            listed = {each.name: each for each in await pool.tools(fresh=fresh)}
            self._check_names(listed)
        except ConfigurationError as error:
            if fresh:
                raise
            # The run has worked before, so this may be one bad worker or deploy, and the call can wait for another.
            raise UnavailableError(str(error)) from None
        offered = [name for name in listed if self._only is None or name in self._only]
        return {
            valid: MCPTool(listed[name], self._policies.get(name, self._policy), pool)
            for name, valid in _valid_names(offered).items()
        }

    async def close(self) -> None:
        if pool := self._pools.get(asyncio.get_running_loop()):
            await pool.close()

    def _pool(self) -> "Pool":
        """A connection belongs to the event loop that opened it."""
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            for ended in [each for each in list(self._pools) if each.is_closed()]:
                self._pools.pop(ended, None)
            self._pools[loop] = self._new_pool()
        return self._pools[loop]

    def _check_names(self, listed: Mapping[str, Any]) -> None:
        """After a typo or a renaming, the tool that was meant would run without its safeguard."""
        for option, names in (("per_tool", self._policies), ("only", self._only or ())):
            if missing := [name for name in names if name not in listed]:
                raise ConfigurationError(
                    f"{self._address} has no tool {missing[0]!r}, which {option}= names. Correct or remove it. "
                    f"The server has: {clip(', '.join(sorted(listed)), 1_000) or 'no tools'}."
                )


def _valid_names(names: list[str]) -> dict[str, str]:
    """All that would share a name get a suffix, so that a parked call never reaches a tool that was added later."""
    wanted = [(re.sub(r"[^A-Za-z0-9_-]", "_", name), (name,)) for name in names]
    return dict(zip(names, distinct(list(wanted)), strict=True))
