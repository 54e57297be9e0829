"""When the provider says that the context is full, the model is sent less and the transcript stays whole."""

import random
from operator import is_

import pytest
from pydantic import BaseModel

from bide import Agent, Image, Prompt, ProviderError, ToolContext
from tests.endpoint import APIS, CONTEXT_FULL, Call, Says, calls


def read(size: int):
    return "START" + "x" * size + "END"


class Clipping(BaseModel):
    text: str


def clip(ctx: ToolContext, size: int):
    ctx.emit(Clipping(text=read(size)))


class Model:
    """Refuses a request over `limit` bytes, summarises when asked to, and otherwise gives its replies in turn."""

    def __init__(self, endpoint, limit, *replies, summary="They talked."):
        self.limit, self.summary, self.replies = limit, summary, iter(replies)
        self.answered, self.records, self.refused = [], [], []
        endpoint.script(self)

    def __call__(self, request):
        if request.size > self.limit:
            self.refused.append(request)
            return CONTEXT_FULL
        if request.instructions.startswith("You condense"):
            self.records.append(request.transcript[0][1])
            return self.summary
        self.answered.append(request)
        return next(self.replies, "Done.")


def compactions(result):
    return [each for each in result.prompt.output if each.role == "compaction"]


def chat(turns, size):
    return [
        Prompt(content=f"Question {n}. " + "q" * size, output=[{"role": "assistant", "content": f"Answer {n}."}])
        for n in range(turns)
    ]


@pytest.mark.parametrize("api", APIS)
async def test_a_huge_result_is_cut_and_the_session_goes_on(site, endpoint, api):
    model = Model(endpoint, 1_000_000, calls("read", size=5_000), calls("read", size=3_000_000))
    engine = await site.start(Agent("a", model=endpoint.model(api), tools=[read]))

    first = await engine.run("a", "Read", session="s")
    small, huge = model.answered[-1].results
    assert small == read(5_000)
    assert (huge[:5], huge[-3:]) == ("START", "END")
    assert "characters were left out" in huge
    assert first.tool_results[1].content == read(3_000_000)
    assert len({each.size for each in model.refused}) == len(model.refused) == 2

    assert (await engine.run("a", "Thanks", session="s")).content == "Done."
    assert (len(model.refused), model.records) == (2, [])


async def test_without_compaction_the_error_has_the_transcript_and_the_remedy(site, endpoint):
    model = Model(endpoint, 10_000, calls("read", size=30_000))
    engine = await site.start(Agent("a", model=endpoint.model(), tools=[read], compact=False))

    with pytest.raises(ProviderError, match="compact=True") as raised:
        await engine.run("a", "Read")

    assert raised.value.context_full
    assert raised.value.messages[-1].content == read(30_000)
    assert len(model.refused) == 1


async def test_old_results_are_cut_before_the_newest(site, endpoint):
    model = Model(endpoint, 45_000, *[calls("read", size=10_000)] * 5)
    engine = await site.start(Agent("a", model=endpoint.model(), tools=[read]))
    await engine.run("a", "Read")

    assert ["left out" in each for each in model.answered[-1].results] == [True, True, True, True, False]
    assert model.records == []


@pytest.mark.parametrize("api", APIS)
async def test_old_turns_become_a_summary_that_travels_with_the_prompts(site, endpoint, api):
    model = Model(endpoint, 20_000)
    engine = await site.start(Agent("a", model=endpoint.model(api)))
    past = chat(30, 1_000)
    result = await engine.run("a", "And now?", prompts=past)

    sent = model.answered[0].transcript
    assert "They talked." in sent[0][1]
    assert sent[-2:] == [("assistant", "Answer 29."), ("user", "And now?")]
    everything = "".join(model.records) + str(sent)
    assert all(everything.count(f"Question {n}.") == everything.count(f"Answer {n}.") == 1 for n in range(30))
    assert len(result.messages) == 62
    assert (result.iterations, result.metadata.usage.total_tokens) == (1, 15 * (1 + len(model.records)))

    for kept in (past, past[-2:]):
        await engine.run("a", "More", prompts=[*kept, result.prompt])
        assert model.answered[-1].transcript[0] == sent[0]
    assert len(model.refused) == 1


@pytest.mark.parametrize("huge", ["y" * 400_000, [Image(data=b"y" * 400_000, media_type="image/png")]], ids=type)
async def test_a_message_that_can_never_fit_fails_its_run_and_not_the_session(site, endpoint, huge):
    model = Model(endpoint, 20_000)
    engine = await site.start(Agent("a", model=endpoint.model()))
    await engine.run("a", "My name is Ada.", session="s")
    with pytest.raises(ProviderError, match="send less"):
        await engine.run("a", huge, session="s")
    assert model.records == []

    for message in ("Never mind.", "Who am I?"):
        await engine.run("a", message, session="s")
        assert model.answered[-1].transcript[-1] == ("user", message)
    assert "My name is Ada." in model.records[0]


async def test_a_message_that_only_just_fits_goes_whole(site, endpoint):
    model = Model(endpoint, 100_000)
    engine = await site.start(Agent("a", model=endpoint.model()))
    await engine.run("a", "y" * 99_000, prompts=chat(2, 1_000))

    assert model.answered[0].transcript[-1] == ("user", "y" * 99_000)


async def test_a_long_task_leaves_room_to_work_in_a_small_context(site, endpoint):
    model = Model(endpoint, 6_000, *[Says("t" * 1_500, [Call("read", {"size": 1_000})])] * 5)
    engine = await site.start(Agent("a", model=endpoint.model(), tools=[read]))

    assert (await engine.run("a", "Sort these: " + "y" * 5_000)).content == "Done."
    assert "Sort these" in model.answered[-1].transcript[0][1]


async def test_a_huge_item_is_cut_like_a_result(site, endpoint):
    model = Model(endpoint, 20_000, calls("clip", size=100_000))
    engine = await site.start(Agent("a", model=endpoint.model(), tools=[clip], item_types=[Clipping]))
    await engine.run("a", "Clip")

    assert "left out" in model.answered[-1].transcript[-1][1]


@pytest.mark.parametrize("summary", [Says(""), Says("I refuse.", finish="content_filter")], ids=["empty", "refused"])
async def test_an_excerpt_stands_in_for_a_summary_that_the_model_will_not_write(site, endpoint, summary):
    model = Model(endpoint, 20_000, summary=summary)
    engine = await site.start(Agent("a", model=endpoint.model()))
    await engine.run("a", "And now?", prompts=chat(30, 1_000))

    assert "Question 0." in model.answered[0].transcript[0][1]


async def test_a_summary_that_is_too_long_for_a_smaller_model_is_shortened_in_turn(site, endpoint):
    model = Model(endpoint, 200_000, summary="s" * 30_000)
    engine = await site.start(Agent("a", model=endpoint.model()))
    first = await engine.run("a", "And now?", prompts=chat(3, 100_000))
    model.limit = 8_000

    assert (await engine.run("a", "More", prompts=[first.prompt])).content == "Done."
    assert len(model.answered[0].transcript[0][1]) > 30_000


@pytest.mark.parametrize("api", APIS)
async def test_a_long_run_is_compacted_again_and_again_with_calls_paired_and_no_stale_reasoning(site, endpoint, api):
    rng = random.Random(3)
    steps = [
        Says(
            "t" * rng.choice([10, 3_000]),
            calls=[Call("read", {"size": rng.choice([10, 2_000, 30_000])}) for _ in range(rng.randint(1, 3))],
            reasoning=f"thought-{n}-",
        )
        for n in range(30)
    ]
    model = Model(endpoint, 16_000, *steps)
    engine = await site.start(Agent("a", model=endpoint.model(api), tools=[read]))
    result = await engine.run("a", "Read the whole library")

    assert endpoint.refusals == []
    assert len(compactions(result)) >= 10
    assert len({each.kept for each in compactions(result)}) > 2
    assert len(result.tool_results) == sum(len(step.calls) for step in steps)
    assert all("Read the whole library" in each.transcript[0][1] for each in model.answered)
    sent_back = [(n, later) for n in range(30) for later in model.answered if f"thought-{n}-" in str(later.body)]
    assert sent_back
    for n, later in sent_back:
        before = model.answered[n].transcript
        assert later.transcript[: len(before)] == before


@pytest.mark.parametrize("first", ["read", "clip"], ids=["result", "item"])
async def test_steps_reuse_message_objects(site, endpoint, first):
    seen = []

    async def watch(call, next):
        reply = await next(call)
        seen.extend([call.messages] if call.kind == "model" and call.tools else [])
        return reply

    Model(endpoint, 20_000, calls("read", size=30_000), *[calls(first, size=1)] * 4)
    agent = Agent("a", model=endpoint.model(), tools=[read, clip], item_types=[Clipping], middleware=[watch])
    await (await site.start(agent)).run("a", "Read", prompts=chat(30, 500))

    assert len(seen[-1]) > len(seen[-3])
    assert all(map(is_, seen[-3], seen[-1]))
