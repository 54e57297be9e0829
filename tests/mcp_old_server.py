"""An MCP server of the 2025 protocol with no SDK, so it starts at once and can list tools that an SDK would refuse.

Its tools are the JSON in $TOOLS. It speaks stdio, or with `serve_http` streamable HTTP with sessions. Over stdio, it
answers nothing while the file $HOLD exists, and with $EXIT_IF_PROBED it exits when asked for its protocol versions.
"""

import json
import os
import sys
import time
from contextlib import asynccontextmanager


def reply(request, tools):
    params = request.get("params", {})
    arguments = params.get("arguments", {})
    said = {"content": [{"type": "text", "text": f"{params.get('name')} {arguments}"}]}
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "old", "version": "1"},
        },
        "tools/list": {"tools": tools, "nextCursor": ""},
        "tools/call": arguments.get("result", said),
    }
    known = request["method"] in results and params.get("cursor") is None
    body = {"result": results[request["method"]]} if known else {"error": {"code": -32601, "message": "Unknown"}}
    return {"jsonrpc": "2.0", "id": request["id"], **body}


@asynccontextmanager
async def serve_http(tools, on_call):
    """Gives the URL. `on_call()` may return an HTTP status with which to turn a call away."""
    from aiohttp import web

    async def post(http):
        request = await http.json()
        if "id" not in request:
            return web.Response(status=202)
        if request["method"] == "tools/call" and (status := on_call()):
            return web.Response(status=status)
        return web.json_response(reply(request, tools), headers={"mcp-session-id": "one"})

    app = web.Application()
    app.router.add_post("/mcp", post)
    app.router.add_get("/sse", post)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    while os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.01)
    for line in sys.stdin:
        request = json.loads(line)
        if request["method"] == "server/discover" and "EXIT_IF_PROBED" in os.environ:
            sys.exit(1)
        if "id" in request:
            print(json.dumps(reply(request, json.loads(os.environ["TOOLS"]))), flush=True)
