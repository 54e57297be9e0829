"""The pure rules hold for any input: who wins an interrupt, how calls pair with results, what counts as a repeat."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from bide import InterruptNotPendingError, InvalidAnswerError
from bide.core import visibility
from bide.core.data import dump
from bide.core.interrupts import Answer, AnswerSignal, Interrupt, Ledger
from bide.core.messages import Reply, ToolCall, ToolResult, UserMessage
from bide.core.step import APPROVAL_KEY, UNKNOWN_KEY, Attempted, Step, doubts_about, fingerprint, fold_doubts
from bide.core.transcript import Entry, Item, Pause, conversation

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
DEADLINE = 60
SHOWN = {"amount": 250, "urgent": False, "note": "x"}
PROPERTIES = {"amount": {"type": "integer"}, "urgent": {"type": "boolean"}, "note": {}}
ENTRIES = TypeAdapter(list[Entry])

scalars = st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from([0.5, "", "a", "é", "1"])
names = st.sampled_from("abc")
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner), max_leaves=4)
arguments = st.dictionaries(names, values)


def interrupt(id, **fields):
    known = {"run_id": "run", "agent": "clerk", "tool": "pay", "reason": "Pay?", "created_at": NOON, "arguments": SHOWN}
    schema = {"type": "object", "properties": PROPERTIES, "required": ["amount"], "additionalProperties": False}
    return Interrupt(id=id, arguments_schema=schema, **{**known, **fields})


def ledger():
    opened = Ledger("run")
    opened.open["yes-or-no"] = interrupt("yes-or-no")
    opened.open["typed"] = interrupt("typed", answer_schema={"type": "integer"})
    opened.open["timed"] = interrupt("timed", expires_at=NOON + timedelta(seconds=DEADLINE))
    return opened


def offer(opened, outcome, second=0, **signal):
    answer = opened.judge(outcome, AnswerSignal(**signal), NOON + timedelta(seconds=second))
    opened.close(answer)
    return answer


offers = st.fixed_dictionaries(
    {
        "outcome": st.sampled_from(["approved", "approved", "rejected"]),
        "second": st.sampled_from([0, DEADLINE - 1, DEADLINE, DEADLINE + 1]),
        "interrupt_id": st.sampled_from(["yes-or-no", "typed", "timed", "not-yet"]),
        "value": st.sampled_from([None, None, 0, 7, False, "7"]),
        "arguments": st.sampled_from([None, None, {"amount": 1}, {"amount": "one"}, {"other": 1}]),
    }
)


def is_in_time(each):
    return each["interrupt_id"] != "not-yet" and (each["interrupt_id"] != "timed" or each["second"] < DEADLINE)


def is_well_formed(each):
    fits = type(each["value"]) is int if each["interrupt_id"] == "typed" else each["value"] is None
    return each["outcome"] == "rejected" or (fits and each["arguments"] in (None, {"amount": 1}))


@seeded
@given(st.lists(offers, min_size=4, max_size=16))
def test_the_first_valid_answer_wins_and_every_other_learns_why_it_did_not(sent):
    opened, winners = ledger(), {}
    for place, each in enumerate(sent):
        id, by = each["interrupt_id"], f"person {place}"
        if id not in winners and is_in_time(each) and is_well_formed(each):
            winners[id] = answer = offer(opened, **each, by=by)
            assert (answer.interrupt_id, answer.outcome, answer.by) == (id, each["outcome"], by)
        else:
            still_open = id not in winners and is_in_time(each)
            with pytest.raises(InvalidAnswerError if still_open else InterruptNotPendingError) as refusal:
                offer(opened, **each, by=by)
            assert id not in winners or repr(winners[id].by) in str(refusal.value)
        assert opened.closed == winners
        assert opened.open == {name: asked for name, asked in ledger().open.items() if name not in winners}


@seeded
@given(st.lists(offers, max_size=8))
def test_answers_that_come_before_their_question_are_not_kept_for_it(sent):
    opened = ledger()
    for each in sent:
        with suppress(InterruptNotPendingError, InvalidAnswerError):
            offer(opened, **each)
    opened.open["not-yet"] = interrupt("not-yet")
    assert offer(opened, "rejected", interrupt_id="not-yet") == opened.closed["not-yet"]


@seeded
@given(st.lists(st.sampled_from(["approved", "rejected", "expired", "withdrawn"]), min_size=2, max_size=4))
def test_a_verdict_is_final(outcomes):
    opened = ledger()
    closed = [opened.close(Answer(interrupt_id="timed", outcome=each, at=NOON)) for each in outcomes]
    assert [each is not None for each in closed] == [True] + [False] * (len(outcomes) - 1)
    assert opened.closed["timed"].outcome == outcomes[0]


@seeded
@given(values.filter(lambda value: value is not None))
def test_no_value_passes_for_a_yes(value):
    with pytest.raises(InvalidAnswerError):
        offer(ledger(), "approved", interrupt_id="yes-or-no", value=value)


@seeded
@given(st.fixed_dictionaries({}, optional={"amount": st.integers(249, 251), "urgent": st.booleans(), "note": values}))
def test_an_edit_is_exactly_what_the_approver_changed(form):
    answer = offer(ledger(), "approved", interrupt_id="yes-or-no", arguments=form)
    kept = Answer.model_validate_json(dump(answer)).edit or {}
    assert dump({**SHOWN, **kept}) == dump({**SHOWN, **form})
    assert all(value != SHOWN[name] for name, value in kept.items())


@pytest.mark.parametrize(("shown", "sent"), [(1, True), (False, 0), ([0], [False])])
def test_a_change_between_a_number_and_a_boolean_is_an_edit(shown, sent):
    opened = ledger()
    opened.open["any"] = interrupt("any", arguments={"note": shown})
    assert dump(offer(opened, "approved", interrupt_id="any", arguments={"note": sent}).edit) == dump({"note": sent})


@st.composite
def lives(draw, call):
    """All the entries of one call: any questions with their answers, any items, and its result."""
    entries = []
    for number in range(draw(st.integers(0, 2))):
        asked = interrupt(f"{call.id}-{number}", arguments=draw(arguments))
        key = draw(st.sampled_from([APPROVAL_KEY, UNKNOWN_KEY, "Pay 1?"]))
        entries.append(Pause(call_id=call.id, key=key, interrupt=asked, kept=draw(st.none() | arguments)))
        outcome, edit = draw(st.sampled_from(["approved", "approved", "rejected"])), draw(st.none() | arguments)
        entries.append(Answer(interrupt_id=asked.id, outcome=outcome, at=NOON, value=draw(values), edit=edit))
        if outcome == "rejected":
            break
    for number in range(draw(st.integers(0, 2))):
        item = Item(call_id=call.id, type="Note", data=draw(values), content=f"item {number} of {call.id}")
        entries.insert(0 if number == 0 else len(entries), item)
    return [*entries, ToolResult(call_id=call.id, name="pay", content=f"result of {call.id}")]


@st.composite
def transcripts(draw):
    """Entries with each reply's calls interleaved in any order, and what the model must be sent for them."""
    entries, expected = [UserMessage(content="Hi")], ["Hi"]
    for step in range(draw(st.integers(1, 2))):
        # Some providers number each reply's calls from the start.
        ids = draw(st.permutations("wxyz"))[: draw(st.integers(0, 4))]
        made = [ToolCall(id=id, name="pay", arguments=draw(arguments), key=f"key {step} {id}") for id in ids]
        own = [draw(lives(call)) for call in made]
        entries.append(Reply(content=f"reply {step}", tool_calls=made))
        expected += [f"reply {step}", *(life[-1].content for life in own)]
        expected += [each.content for life in own for each in life if isinstance(each, Item)]
        turns = draw(st.permutations([place for place, life in enumerate(own) for _ in life]))
        entries += [own[place].pop(0) for place in turns]
        if draw(st.booleans()):
            entries.append(UserMessage(content=f"steer {step}"))
            expected.append(f"steer {step}")
    return entries, expected


@seeded
@given(transcripts())
def test_results_follow_their_reply_in_call_order_however_the_calls_finish(transcript):
    entries, expected = transcript
    assert [each.content for each in conversation(entries)] == expected
    assert conversation(ENTRIES.validate_json(dump(entries))) == conversation(entries)


@seeded
@given(transcripts())
def test_a_run_that_is_lost_at_any_point_leaves_no_call_unpaired(transcript):
    entries, _ = transcript
    for cut in range(1, len(entries) + 1):
        closing = Step.after(entries[:cut]).abandon({})
        messages = conversation([*entries[:cut], *closing])
        for place, reply in enumerate(messages):
            ids = [call.id for call in getattr(reply, "tool_calls", ())]
            assert [each.call_id for each in messages[place + 1 : place + 1 + len(ids)]] == ids
        assert sum(each.role == "tool" for each in messages) == sum(
            len(each.tool_calls) for each in messages if each.role == "assistant"
        )
        assert all(each.status == "unknown" and each.doubts for each in closing)


@seeded
@given(transcripts())
def test_a_step_goes_on_the_same_after_a_trip_through_json_at_any_point(transcript):
    entries, _ = transcript
    straight, travelled = Step(), Step()
    for count, entry in enumerate(entries, 1):
        straight.apply(entry)
        travelled.apply(entry)
        travelled = Step.model_validate_json(dump(travelled))
        rebuilt = Step.after(ENTRIES.validate_json(dump(entries[:count])))
        assert travelled == straight == rebuilt
        assert list(travelled.open) == list(straight.open)


def respelled(value):
    """The same JSON with its keys reversed and its whole numbers as floats."""
    if isinstance(value, dict):
        return {name: respelled(value[name]) for name in reversed(value)}
    if isinstance(value, list):
        return [respelled(each) for each in value]
    return float(value) if type(value) is int else value


@seeded
@given(arguments, arguments)
def test_a_repeat_is_known_however_the_model_spells_it(written, defaults):
    mark = fingerprint("pay", written, defaults)
    assert fingerprint("pay", respelled(written), defaults) == mark
    assert fingerprint("pay", {**defaults, **written}, defaults) == mark
    assert fingerprint("refund", written, defaults) != mark


@seeded
@given(arguments, names, values, values)
def test_calls_that_differ_are_no_repeats(others, name, one, other):
    marks = {fingerprint("pay", {**others, name: each}, {}) for each in (one, other)}
    assert (len(marks) == 1) == (json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True))


@seeded
@given(arguments, arguments, arguments, arguments)
def test_a_doubt_covers_the_call_as_written_and_as_edited(written, edit, new_edit, defaults):
    state = Attempted(call=ToolCall(id="1", name="pay", arguments=written, key="key"), edit=edit, new_edit=new_edit)
    forms = written, {**written, **edit, **new_edit}
    assert doubts_about(state, defaults) == {"key": sorted({fingerprint("pay", form, defaults) for form in forms})}


@seeded
@given(
    st.lists(st.dictionaries(st.sampled_from(["key 1", "key 2"]), st.lists(names, max_size=2)), max_size=6),
    st.integers(0, 6),
)
def test_a_doubt_stands_until_it_is_lifted_across_any_break_in_the_run(changes, cut):
    results = [ToolResult(call_id="1", name="pay", content="", doubts=each) for each in changes]
    standing = {}
    for key, marks in (item for each in changes for item in each.items()):
        standing[key] = standing.get(key, set()) | set(marks) if marks else set()
    carried = fold_doubts({}, results[:cut])
    before = dict(carried)
    after = fold_doubts(carried, ENTRIES.validate_json(dump(results[cut:])))
    assert after == {key: sorted(marks) for key, marks in standing.items() if marks}
    assert carried == before


texts = st.text(st.sampled_from("'\"`\\%=, \n\0()*aF2é😀") | st.characters(codec="utf-8"), max_size=12)


@seeded
@given(texts)
def test_escaped_text_holds_no_syntax_and_loses_nothing(text):
    escaped = visibility.escape(text)
    assert re.fullmatch(r"(?:[\w.@:+-]|%[0-9A-F]{2}|[^\0-\x7f])*", escaped)
    assert unquote(escaped) == text


@seeded
@given(texts, st.characters(categories=["Cs"]))
def test_a_lone_surrogate_can_be_sent(text, surrogate):
    assert unquote(visibility.escape(text + surrogate).encode()) == f"{text}?"


@seeded
@given(texts.filter(bool), st.dictionaries(texts, texts, max_size=3))
def test_a_filter_asks_for_exactly_what_the_run_is_listed_under(user_id, labels):
    listed = {pair.key.name: pair.value for pair in visibility.attributes("clerk", user_id, labels)}
    asked = [re.fullmatch(r"(\w+) = '([^'\\]*)'", each).groups() for each in visibility.filters(user_id, labels)]
    stored = listed.get("BideLabels", [])
    assert asked == [("BideUser", listed["BideUser"]), *(("BideLabels", each) for each in stored)]
    assert visibility.labels_from(stored) == labels
