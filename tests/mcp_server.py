"""An MCP server on the official SDK: `python -m tests.mcp_server` for stdio, or with a port for streamable HTTP.

It writes what it does to the file $TEST_NOTES. If a file `extra` lies beside that, it offers one more tool. Over HTTP
it wants the header `Authorization: Bearer <TOKEN>`.
"""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

TOKEN = "made-up-mcp-token-123"
PIXEL = base64.b64encode(b"\x89PNG\r\n\x1a\n made up").decode()
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}


def note(line):
    with open(os.environ["TEST_NOTES"], "a") as notes:
        notes.write(f"{line}\n")


def text(words, **more):
    return {"content": [{"type": "text", "text": words}], **more}


async def answer(name, arguments, meta):
    from mcp.shared.exceptions import MCPError

    note(name)
    match name:
        case "pay":
            return text(f"paid {arguments['amount']}")
        case "missing":
            return text("page not found", isError=True)
        case "refuse":
            raise MCPError(-32602, "no such city")
        case "crash":
            raise MCPError(-32603, "the ledger broke")
        case "die":
            os._exit(1)
        case "hang":
            try:
                await asyncio.Event().wait()
            finally:
                note("hang was cancelled")
        case "gate":
            while not Path(os.environ["TEST_NOTES"]).with_name("open").exists():
                await asyncio.sleep(0.01)
            return text("through")
        case "leak":
            return text(f"token {TOKEN} in {os.environ.get('REGION')}", isError=arguments["fail"])
        case "echo":
            return arguments["result"]
        case "big":
            return text("x" * 2_000_000)
        case "key":
            return text(meta["bide/idempotencyKey"])
        case "where":
            return text(json.dumps([os.getcwd(), os.environ.get("REGION"), os.environ.get("WORKER_SECRET")]))
    return text(str(os.getpid()))


def build():
    import mcp_types as types
    from mcp.server import Server

    async def list_tools(ctx, params):
        names = [
            "pay",
            "pid",
            "missing",
            "refuse",
            "crash",
            "die",
            "hang",
            "gate",
            "leak",
            "echo",
            "big",
            "key",
            "where",
        ]
        names += ["extra"] * Path(os.environ["TEST_NOTES"]).with_name("extra").exists()
        hints = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)
        first = int(params.cursor or 0) if params else 0
        tools = [
            types.Tool(name=name, input_schema=AMOUNT if name == "pay" else {"type": "object"}, annotations=hints)
            for name in names[first : first + 5]
        ]
        return types.ListToolsResult(tools=tools, next_cursor=str(first + 5) if names[first + 5 :] else None)

    async def call_tool(ctx, params):
        return types.CallToolResult.model_validate(await answer(params.name, params.arguments, params.meta))

    return Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio(server):
    from mcp.server.stdio import stdio_server

    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def over_http(server, port):
    import uvicorn
    from starlette.responses import PlainTextResponse

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        given = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        allowed = scope["type"] != "http" or given == f"Bearer {TOKEN}"
        await (inner if allowed else PlainTextResponse(f"{given} is wrong", 401))(scope, receive, send)

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")


if __name__ == "__main__":
    if sys.argv[1:]:
        over_http(build(), int(sys.argv[1]))
    else:
        asyncio.run(over_stdio(build()))
