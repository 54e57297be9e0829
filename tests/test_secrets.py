"""No credential and no raw exception text is recorded."""

import pytest

from bide import Agent, BideError, ProviderError, ToolContext, tool
from tests.endpoint import Raw, calls
from tests.site import listed


@pytest.mark.parametrize("inline", [False, True])
async def test_keys_and_exception_text_stay_out_of_everything(site, endpoint, caplog, inline):
    @tool(idempotent=True, inline=inline)
    def fetch() -> str:
        raise OSError("GET https://api.example/?token=canary-tool failed") from KeyError("canary-cause")

    endpoint.script(calls("fetch"), Raw(401, {"error": {"message": "The key canary-provider-key-123 is wrong"}}))
    model = endpoint.model(default_query={"key": "canary-provider-key-123"})
    agent = Agent("clerk", model=model, tools=[fetch], inline=inline)
    run = await (await site.start(agent)).start(agent, "Go", session="s")
    with pytest.raises(ProviderError) as raised:
        await run.result()

    error = raised.value
    assert (error.__cause__, error.__context__) == (None, None)
    seen = [str(error), error.messages, await listed(run.events()), [each.body for each in endpoint.requests]]
    assert "canary" not in str(seen)
    recorded = await site.recorded()
    assert b"canary" not in recorded
    assert b'.py", line' not in recorded
    assert "canary-tool" in caplog.text


@pytest.mark.parametrize("where", ["instructions", "middleware"])
async def test_a_failure_in_other_user_code_is_recorded_by_its_type_alone(site, endpoint, where):
    async def fails(*_):
        raise LookupError("canary")

    agent = Agent("clerk", model=endpoint.model(), **{where: fails if where == "instructions" else [fails]})
    with pytest.raises(BideError, match=f"{where}.* raised LookupError"):
        await (await site.start(agent)).run(agent, "Go")
    assert b"canary" not in await site.recorded()


async def test_context_is_in_the_history_and_nowhere_else(site, endpoint):
    def pay(ctx: ToolContext) -> str:
        ctx.ask(f"Pay with a token of {len(ctx.context['token'])} characters?")

    endpoint.script(calls("pay"))
    agent = Agent("clerk", model=endpoint.model(default_headers={"x-auth": "canary-header"}), tools=[pay])
    paused = await (await site.start(agent, deps="canary-deps")).run(agent, "Go", context={"token": "canary-context"})

    recorded = await site.recorded()
    assert recorded.count(b"canary") == recorded.count(b"canary-context") == 1
    described = await site.client.get_workflow_handle(paused.run_id).describe()
    assert b"canary" not in described.raw_description.SerializeToString()
    assert "canary" not in str([endpoint.requests[0].body, paused])
