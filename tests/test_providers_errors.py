"""Failed model calls: which are worth another attempt, and what the error may say."""

import asyncio
import importlib
import socket
import time
import traceback
from email.utils import formatdate
from typing import get_args
from urllib.parse import quote

import httpx
import openai
import pytest
from openai.types.responses import ResponseError

from bide.core.errors import ProviderError
from bide.providers import OpenAIChat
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
        (Raw(429, error(code="rate_limit_exceeded", message="The input or output tokens must be reduced")), "context"),
        (Raw(413, "<html>too large</html>"), "context"),
    ],
)
async def test_http_error_is_judged_by_its_code_and_sent_once(server, api, reply, verdict):
    server.script(lambda request: reply)
    failure = await failure_of(server.model(api, max_retries=5))
    assert (failure.retryable, failure.context_full) == (verdict == "retry", verdict == "context")
    assert (failure.status, len(server.requests)) == (reply.status, 1)


async def test_each_servers_way_of_saying_that_the_context_is_full_is_understood(server):
    model = server.model()
    for words in [
        "input length and `max_tokens` exceed context limit: 199000 + 32000 > 200000",
        "Too much media: 0 document pages + 101 images > 100",
        "Prompt too long",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "The decoder prompt (length 9) is longer than the maximum model length of 8.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Input length 9 exceeds the maximum allowed input length of 8 tokens.",
        "Your request exceeded model token limit: 8",
        "Range of input length should be [1, 8]",
        "invalid params, context window exceeds limit",
    ]:
        server.script(Raw(400, error(type="invalid_request_error", message=words)))
        assert (await failure_of(model)).context_full, words


@pytest.mark.parametrize(
    "words", ["Your credit balance is too low", "You have reached your specified workspace API usage limits"]
)
async def test_empty_account_is_not_blamed_on_the_request(server, words):
    server.script(Raw(400, error(type="invalid_request_error", message=words)))
    assert "credit and spending limits" in str(await failure_of(server.model("anthropic")))


async def test_only_the_servers_own_faults_are_retried_among_the_sdks_codes_for_a_failed_response(server):
    model, retried = server.model("openai"), set()
    for code in get_args(ResponseError.model_fields["code"].annotation):
        server.script(Raw(200, sse({"type": "response.failed", "response": error(code=code)})))
        if (await failure_of(model)).retryable:
            retried.add(code)
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


async def test_client_on_the_older_httpx_has_its_errors_judged_alike(server):
    server.script(Raw(401, f"Who is {KEY}?"))
    async with httpx.AsyncClient() as http:
        failure = await failure_of(server.model(http_client=http))
    assert (failure.status, failure.retryable) == (401, False) and KEY not in str(failure)


async def test_client_that_lacks_a_package_fails_at_once_and_names_it(server):
    async def token():
        importlib.import_module("absent_cloud_auth")

    failure = await failure_of(server.model(api_key=token))
    assert not failure.retryable and "'absent_cloud_auth'" in str(failure)


@pytest.mark.parametrize(
    ("api", "event", "verdict"),
    [
        ("anthropic", {"type": "error", **error(type="overloaded_error")}, "retry"),
        ("anthropic", {"type": "error", **error(type="invalid_request_error")}, "final"),
        ("openai", {"type": "error", "code": "server_is_overloaded"}, "retry"),
        ("openai", {"type": "error", "code": "context_length_exceeded"}, "context"),
        ("openai", {"type": "response.failed", "response": error(code="rate_limit_exceeded")}, "retry"),
        ("openai", {"type": "response.failed", "response": error(code="invalid_prompt")}, "final"),
        ("anthropic", {"type": "error", **error(type="throttlingException")}, "retry"),
        ("anthropic", {"type": "error", **error(type="validationException")}, "final"),
        ("openai", {"type": "error", "code": "rate_limit_exceeded", "message": "tokens must be reduced"}, "context"),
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
        seen = [request.url, request.headers["authorization"], KEY, request.headers["x-gateway"], "canary/é +1"]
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


async def test_token_that_the_sdk_leaves_out_of_its_own_error_is_hidden_too(server):
    server.script(lambda request: Raw(401, "Denied: canary-token"))
    azure = {"azure_endpoint": server.url, "api_version": "2026-01-01"}
    for client in (
        openai.AsyncAzureOpenAI(**azure, azure_ad_token_provider=lambda: "canary-token"),
        openai.AsyncOpenAI(base_url=server.url, api_key="k", default_headers={"api-key": "canary-token"}),
    ):
        async with client:
            assert "Denied: [hidden]" in str(await failure_of(OpenAIChat("test", client)))


async def test_short_placeholder_key_does_not_eat_the_message(server):
    server.script(Raw(400, error(message="max_tokens exceeds the maximum")))
    assert "max_tokens exceeds the maximum" in str(await failure_of(server.model(api_key="x")))
