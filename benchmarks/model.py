"""A Chat Completions endpoint that follows the prompt's script at once: `python -m benchmarks.model PORT [remember]`.

It refuses a request that lacks any earlier turn or result, so no engine gains by sending less.
"""

import asyncio
import json
import sys
import time
import uuid

from aiohttp import web

from benchmarks.script import Script, record

TOKEN_INTERVAL = 0.02
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
HEAD = {"id": "chatcmpl-bench", "created": 1, "model": "scripted"}


class Remembering:
    """Parses only what a request adds to the last one. Otherwise a run of 10,000 steps would mostly time the model."""

    def __init__(self):
        self.text, self.messages = b"", []

    def __call__(self, body):
        start = body.index(b"[", body.index(b'"messages"')) + 1
        if not body.startswith(self.text, start):
            self.text, self.messages = b"", []
        rest = body[start + len(self.text) :].decode()
        added, end = json.JSONDecoder().raw_decode("[" + rest.replace(",", " ", rest.startswith(",")))
        self.text, self.messages = self.text + rest[: end - 2].encode(), self.messages + added
        return {"messages": self.messages, "stream": True}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def checked(messages):
    """The last turn's script, and how many of its calls have a result."""
    turns = [place for place, message in enumerate(messages) if message["role"] == "user"]
    script = Script.read(text_of(messages[turns[-1]]))
    if len(turns) != script.earlier + 1:
        raise ValueError(f"{len(turns) - 1} earlier turns came, not {script.earlier}")
    results = [text_of(message) for message in messages[turns[-1] :] if message["role"] == "tool"]
    for key, result in enumerate(results[: script.steps]):
        if len(result) != script.size or not result.startswith(f"{key}:"):
            raise ValueError(f"result {key} is missing, cut or out of order")
    return script, len(results)


def call(index, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def reply(script, done):
    if done < script.steps:
        return {"content": None, "tool_calls": [call(0, "lookup", key=done, size=script.size)]}
    if script.then and done == script.steps:
        # Each such tool takes a `message`, as a subagent does.
        calls = [
            call(index, script.then, message=Script(steps=1).prompt(record(index, script.size)))
            for index in range(script.calls)
        ]
        return {"content": None, "tool_calls": calls}
    return {"content": "" if script.tokens else script.answer}


def event(delta, finish=None, **more):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps({**HEAD, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n".encode()


async def complete(request):
    try:
        body = parse(await request.read())
        script, done = checked(body["messages"])
    except ValueError as error:
        return web.json_response({"error": {"message": str(error)}}, status=400)
    message = {"role": "assistant", **reply(script, done)}
    finish = "tool_calls" if "tool_calls" in message else "stop"
    if not body.get("stream"):
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return web.json_response({**HEAD, "object": "chat.completion", "choices": choices, "usage": USAGE})
    ending = event({}, finish) + event({}, choices=[], usage=USAGE) + b"data: [DONE]\n\n"
    if finish != "stop" or not script.tokens:
        return web.Response(body=event(message) + ending, content_type="text/event-stream")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(script.tokens):
        await response.write(event({"content": f"{time.time():.4f} "}))
        await asyncio.sleep(TOKEN_INTERVAL)
    await response.write_eof(ending)
    return response


if __name__ == "__main__":
    parse = Remembering() if "remember" in sys.argv else json.loads
    app = web.Application(client_max_size=1 << 30)
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
