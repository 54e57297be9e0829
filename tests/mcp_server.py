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
TOOLS = ["pay", "pid", "missing", "refuse", "sign_in", "crash", "ask", "in_rounds", "die", "hang", "gate", "leak"]
TOOLS += ["echo", "big", "key", "where"]
CURSORS = [None, "", "third", "fourth"]
AMOUNT = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}


def note(line):
    with open(os.environ["TEST_NOTES"], "a") as notes:
        notes.write(f"{line}\n")


def text(words, **more):
    return {"content": [{"type": "text", "text": words}], **more}


async def answer(params):
    from mcp.shared.exceptions import MCPError

    name, arguments = params.name, params.arguments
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
        case "sign_in":
            raise MCPError(-32042, "sign in first")
        case "ask":
            question = {"mode": "form", "message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
            return {"inputRequests": {"sure": {"method": "elicitation/create", "params": question}}}
        case "in_rounds" if not params.request_state:
            return {"requestState": "begun"}
        case "in_rounds" if arguments["fail"]:
            raise MCPError(-32602, "the state has expired")
        case "in_rounds":
            return text("second round")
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
            return text(params.meta["bide/idempotencyKey"])
        case "where":
            return text(json.dumps([os.getcwd(), os.environ.get("REGION"), os.environ.get("WORKER_SECRET")]))
    return text(str(os.getpid()))


def build():
    import mcp_types as types
    from mcp.server import Server

    async def list_tools(ctx, params):
        names = TOOLS + ["extra"] * Path(os.environ["TEST_NOTES"]).with_name("extra").exists()
        hints = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)
        page = CURSORS.index(params and params.cursor)
        tools = [
            types.Tool(name=name, input_schema=AMOUNT if name == "pay" else {"type": "object"}, annotations=hints)
            for name in names[5 * page : 5 * page + 5]
        ]
        return types.ListToolsResult(tools=tools, next_cursor=[*CURSORS, None][page + 1])

    async def call_tool(ctx, params):
        result = await answer(params)
        return (types.CallToolResult if "content" in result else types.InputRequiredResult).model_validate(result)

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
