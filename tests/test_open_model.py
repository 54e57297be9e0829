"""A real model on a server that we did not write. Opt in by naming the server:

    llama-server -m SmolLM2-135M-Instruct.gguf --ctx-size 2048 --parallel 1 --port 8080 \\
        --chat-template-file tests/open_model.jinja
    BIDE_TEST_OPEN_MODEL=http://127.0.0.1:8080 pytest tests/test_open_model.py

The template adds tools, which the model's own lacks.
"""

import json
import os

import pytest

from bide.core.errors import ProviderError
from bide.core.messages import Reply, ToolCall, ToolResult, UserMessage
from bide.providers import resolve
from bide.providers.model import ModelRequest, ToolSchema
from tests.endpoint import APIS

URL = os.environ.get("BIDE_TEST_OPEN_MODEL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not URL, reason="Set BIDE_TEST_OPEN_MODEL to the URL of a running llama-server")

QUESTION = UserMessage(content="What is the capital of France?")
GREEDY = {"max_tokens": 60, "extra_body": {"temperature": 0}}
CITY = json.dumps({"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]})
TOOLS = [ToolSchema("weather", "Get the weather in a city.", CITY)]


@pytest.fixture(params=APIS)
async def model(request, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", URL)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    model = resolve(f"{request.param}:open-model")
    yield model
    await model.close()


@pytest.mark.parametrize("stream", [True, False])
async def test_open_model_answers_and_takes_its_reply_back(model, stream):
    reply = await model.generate([QUESTION], GREEDY, stream=stream)
    assert "Paris" in reply.content
    assert reply.usage.prompt_tokens > 0 and reply.usage.completion_tokens > 0
    later = await model.generate([QUESTION, reply, UserMessage(content="And of Italy?")], GREEDY, stream=stream)
    assert "Rome" in later.content


async def test_open_model_is_cut_off_at_max_tokens(model):
    reply = await model.generate([QUESTION], {**GREEDY, "max_tokens": 3}, stream=True)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 3)


async def test_open_model_calls_a_tool(model):
    # A model this small calls a tool only after examples.
    messages = []
    for city in ("Rome", "Paris", "Rome"):
        call = ToolCall(id="a", name="weather", arguments={"city": city})
        result = ToolResult(call_id="a", name="weather", content="Sunny")
        messages += [UserMessage(content=f"Weather in {city}?"), Reply(tool_calls=[call]), result]
    params = {**GREEDY, "tool_choice": {"type": "any"} if model.provider == "anthropic" else "required"}
    messages.append(UserMessage(content="Weather in Paris?"))
    reply = await model.complete(ModelRequest(messages=messages, tools=TOOLS, params=params))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", {"city": "Paris"})]
    assert reply.finish_reason == "tool_use"


async def test_open_model_takes_parallel_calls_and_an_error_result(model):
    calls = [ToolCall(id="same", name="weather", arguments={"city": city}) for city in ("Paris", "Rome")]
    results = [ToolResult(call_id="same", name="weather", status=each, content=each) for each in ("ok", "error")]
    messages = [QUESTION, Reply(content="Let me look.", tool_calls=calls), *results, QUESTION]
    reply = await model.complete(ModelRequest(messages=messages, instructions="Be brief.", tools=TOOLS, params=GREEDY))
    assert reply.content or reply.tool_calls


async def test_open_model_obeys_an_output_schema(model):
    if model.provider != "openai-chat":
        pytest.skip("llama-server ignores an output schema on this API")
    reply = await model.complete(ModelRequest(messages=[QUESTION], output_schema=CITY, params=GREEDY))
    assert json.loads(reply.content)["city"] in ("Paris", "Rome")


async def test_open_model_says_when_its_context_is_full(model):
    with pytest.raises(ProviderError) as caught:
        await model.generate([UserMessage(content="word " * 20_000)], GREEDY, stream=True)
    assert caught.value.context_full and not caught.value.retryable
