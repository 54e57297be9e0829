"""The tools of an MCP server, for an agent's `tools=`. Needs the extra `mcp`."""

from bide.agents.mcp import MCPServer

__all__ = ["MCPServer"]
