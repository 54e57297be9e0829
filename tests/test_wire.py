"""Real responses from many vendors, read through the adapters."""

import json
from pathlib import Path

import pytest

from bide.core.errors import ProviderError
from bide.core.messages import Reply, ToolResult, UserMessage
from tests.endpoint import Endpoint, Raw

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "wire" / "cases"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"The recordings are third-party data, absent from {FOLDER}"))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")) or [ABSENT], ids=lambda path: path and path.stem)
async def test_recorded_response_reads_right_and_can_be_sent_back(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    expected, question = case["expect"], UserMessage(content="Hello")
    stream = "text/event-stream" in case["headers"].get("content-type", "")
    with Endpoint(Raw(case["status"], case["body"], case["headers"]), "Thanks") as endpoint:
        model = endpoint.model(case["api"].removesuffix("-responses"))
        if "error" in expected:
            with pytest.raises(ProviderError) as caught:
                await model.generate([question], stream=stream)
            assert caught.value.retryable == expected["error"]["retryable"]
            assert caught.value.context_full == ("context-overflow" in path.stem)
            return

        reply = await model.generate([question], stream=stream)
        read = {
            "text": reply.content,
            "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls],
            "finish_reason": reply.finish_reason,
            "prompt_tokens": reply.usage.prompt_tokens,
            "completion_tokens": reply.usage.completion_tokens,
        }
        assert {name: read[name] for name in expected} == expected

        results = [ToolResult(call_id=call.id, name=call.name, content="ok") for call in reply.tool_calls]
        stored = Reply.model_validate_json(reply.model_dump_json())
        assert (await model.generate([question, stored, *results, question])).content == "Thanks"
