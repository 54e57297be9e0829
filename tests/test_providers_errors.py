"""Failed model calls: which are worth another attempt, and what the error may say."""

import asyncio
import socket
import time
import traceback
from email.utils import formatdate
from urllib.parse import quote

import pytest

from bide.core.errors import ProviderError
from tests.endpoint import APIS, KEY, Call, Endpoint, Raw, Says, sse, wire

HELLO = [{"role": "user", "content": "Hello"}]
every_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def server():
    with Endpoint() as endpoint:
        yield endpoint


async def failure_of(model):
    with pytest.raises(ProviderError) as caught:
        await model.generate(HELLO, stream=True)
    assert caught.value.__cause__ is None and caught.value.__context__ is None
    assert str(model) in str(caught.value)
    return caught.value


def error(**fields):
    return {"error": fields}


@every_api
@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (Raw(503, "<html>busy</html>"), "retry"),
        (Raw(529, error(type="overloaded_error")), "retry"),
        (Raw(408), "retry"),
        (Raw(429, error(code="request_quota_exceeded", message="Quota. Please reduce the length.")), "retry"),
        (Raw(400, "", {"x-should-retry": "true"}), "retry"),
        (Raw(500, "", {"x-should-retry": "false"}), "final"),
        (Raw(429, error(code="insufficient_quota"), {"x-should-retry": "true"}), "final"),
        (Raw(429, error(code="project_spend_limit_exceeded")), "final"),
        (Raw(429, error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})), "final"),
        (Raw(400, error(code="tool_use_failed", message="The model wrote: prompt is too long")), "final"),
        (Raw(401, b"\xff\x00"), "final"),
        (Raw(404, [None]), "final"),
        (Raw(400, error(code="context_length_exceeded", message="Anything")), "context"),
        (Raw(400, {"code": 400, "type": "BadRequestError", "message": "The maximum context length is 9"}), "context"),
        (Raw(413, "<html>too large</html>"), "context"),
    ],
)
async def test_http_error_is_judged_by_its_code_and_sent_once(server, api, reply, verdict):
    server.script(lambda request: reply)
    failure = await failure_of(server.model(api, max_retries=5))
    assert (failure.retryable, failure.context_full) == (verdict == "retry", verdict == "context")
    assert (failure.status, len(server.requests)) == (reply.status, 1)


@pytest.mark.parametrize(
    ("api", "event", "verdict"),
    [
        ("anthropic", {"type": "error", **error(type="overloaded_error")}, "retry"),
        ("anthropic", {"type": "error", **error(type="invalid_request_error")}, "final"),
        ("openai", {"type": "error", "code": "server_is_overloaded"}, "retry"),
        ("openai", {"type": "error", "code": "context_length_exceeded"}, "context"),
        ("openai", {"type": "response.failed", "response": error(code="rate_limit_exceeded")}, "retry"),
        ("openai", {"type": "response.failed", "response": error(code="invalid_prompt")}, "final"),
        ("openai", {"type": "response.failed", "response": {"error": None}}, "retry"),
        ("openai-chat", error(code=502, message="Upstream"), "retry"),
        ("openai-chat", error(code="insufficient_quota"), "final"),
        ("openai-chat", {"error": "Something broke"}, "retry"),
        ("openai-chat", {"choices": [{"finish_reason": "error", **error(code=403)}]}, "final"),
    ],
)
async def test_error_inside_a_200_fails_the_call(server, api, event, verdict):
    head, tail, _ = wire(api, Says("Half"))
    server.script(Raw(200, sse(*head, event, *tail)))
    failure = await failure_of(server.model(api))
    assert (failure.retryable, failure.context_full) == (verdict == "retry", verdict == "context")


@every_api
@pytest.mark.parametrize(
    "reply",
    [Says("Half", [Call("a")], then="cut"), Says("Half", [Call("a")], then="eof"), Raw(200), Raw(200, '{"id": "cut')],
)
async def test_reply_that_just_stops_is_worth_another_attempt(server, api, reply):
    server.script(reply)
    assert (await failure_of(server.model(api))).retryable


@every_api
@pytest.mark.parametrize("body", ["<html>Sign in</html>", {"status": "ok"}])
async def test_200_from_something_else_points_at_the_base_url(server, api, body):
    server.script(Raw(200, body))
    failure = await failure_of(server.model(api))
    assert not failure.retryable and "base URL" in str(failure)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "2", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "-5"}, 0),
        ({"retry-after": "inf"}, None),
        ({"retry-after": "soon"}, None),
    ],
)
async def test_retry_after_is_passed_on(server, headers, wait):
    server.script(Raw(429, "", headers))
    assert (await failure_of(server.model())).retry_after == wait


async def test_retry_after_may_be_a_date(server):
    server.script(Raw(429, "", {"retry-after": formatdate(time.time() + 3_600, usegmt=True)}))
    assert 3_000 < (await failure_of(server.model())).retry_after <= 3_600


@every_api
async def test_stream_of_keep_alives_is_dropped_and_its_connection_closed(server, api):
    server.script(Says("Half", then="stall"))
    failure = await failure_of(server.model(api, stall_timeout=0.7))
    assert failure.retryable and "stall_timeout" in str(failure)
    assert await asyncio.to_thread(server.requests[0].left.wait, 30)


async def test_server_that_never_answers_is_dropped(server):
    server.script(lambda request: asyncio.Event().wait())
    assert (await failure_of(server.model(stall_timeout=0.1))).retryable


@every_api
async def test_unreachable_server_is_worth_another_attempt(server, api):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        failure = await failure_of(server.model(api, base_url=url, default_query={"key": "canary-query"}))
    assert failure.retryable and failure.status is None and "canary" not in str(failure)


async def test_header_that_cannot_be_sent_fails_at_once_and_is_not_shown(server):
    failure = await failure_of(server.model(default_headers={"x-gateway": "canary\nkey"}))
    assert not failure.retryable and "canary" not in str(failure)


@every_api
@pytest.mark.parametrize("form", ["401", "text", "stream", "200"])
async def test_no_credential_is_in_the_error_though_the_server_repeats_them_all(server, api, form):
    def repeat(request):
        seen = [request.url, request.headers["authorization"], request.headers["x-gateway"], "canary/é +1"]
        words = f"Denied \x1b[31m {' '.join(seen)} {quote('canary/é +1')} sk-canary***abcd " + "padding " * 9_000
        body = error(message=words)
        return {"401": Raw(401, body), "text": Raw(500, words), "stream": Raw(200, sse(body)), "200": Raw(200, words)}[
            form
        ]

    server.script(repeat)
    secrets = {"default_query": {"key": "canary/é +1"}, "default_headers": {"x-gateway": "Token canary-2"}}
    failure = await failure_of(server.model(api, base_url=f"{server.url}/canary-path/v1", **secrets))
    message = "".join(traceback.format_exception_only(failure))
    assert "Denied" in message and len(message) < 1_000
    assert "canary" not in message and KEY not in message and "\x1b" not in message


async def test_short_placeholder_key_does_not_eat_the_message(server):
    server.script(Raw(400, error(message="max_tokens exceeds the maximum")))
    assert "max_tokens exceeds the maximum" in str(await failure_of(server.model(api_key="x")))
