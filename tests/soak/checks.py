"""The promises, checked against what tools did, what users were told and what the model saw.

Each check yields (promise, detail) for every breach.
"""

from collections import Counter, defaultdict

from temporalio.api.enums.v1 import WorkflowTaskFailedCause

from bide import BideError, ProviderError, RunCancelledError, RunConflictError, SessionBusyError
from tests.soak.model import call_id
from tests.soak.worker import BULK

REPEATED = "repeated side effect"
ANSWER = "lost or misrouted answer"
UNAPPROVED = "unapproved effect"
UNTRUE = "untruthful result"
UNPAIRED = "unpaired call"
SESSION = "lost or interleaved turn"
STEERING = "lost message"
STREAM = "broken stream"
STUCK = "stuck run"
REPLAY = "history that does not replay"
ERROR = "unexpected error"
PROMISES = (REPEATED, ANSWER, UNAPPROVED, UNTRUE, UNPAIRED, SESSION, STEERING, STREAM, STUCK, REPLAY, ERROR)


def check_run(user, events, effects, model):
    """`events` were read after the end, and `effects` are the ledger's lines by job."""
    yield from _ending(user, events, model)
    yield from _pairs(user, events, model)
    yield from _steering(user)
    yield from _stream(user, events)
    verdicts = {each.interrupt_id: each for each in events if each.type == "answer"}
    yield from _answers(user, events, verdicts)
    results = {each.call_id: each for each in events if each.type == "tool_result"}
    for job in user.plan.jobs.values():
        own = [results[id] for id in (call_id(job), call_id(job, again=True)) if id in results]
        if job.task:
            yield from _delegation(user, job, own, model)
            continue
        lines = effects[job.name]
        story = (
            f"{job.tool} {job.name} had the effects {[(each['amount'], each['answer']) for each in lines]} "
            f"and the results {[(each.status, each.content[-200:]) for each in own]}"
        )
        for promise, detail in (*_effects(user, job, own, lines), *_consent(user, job, own, lines, verdicts)):
            yield promise, f"{detail}: {story}"


def check_session(users, prompts):
    """`users` are in the order in which they joined the queue."""
    stored = [prompt.content[0].text.split()[1] for prompt in prompts]
    # A run that is cancelled while it waits for the session has no turn.
    due = [user.plan.id for user in users if user.plan.id in stored or _own_turn(user)]
    if stored != due:
        yield SESSION, f"the session holds {stored}, and should hold {due}"
        return
    by_id = {user.plan.id: user for user in users}
    for place, prompt in enumerate(prompts):
        user = by_id[stored[place]]
        if not user.outcome.messages:
            continue
        if (before := _openings(user.outcome.messages)) != stored[: place + 1]:
            yield SESSION, f"{user.plan.id} saw the turns {before} of {stored}"
        kept = [each.model_dump_json() for each in prompt.output if each.role in ("assistant", "tool", "user")]
        if sorted(kept) != sorted(each.model_dump_json() for each in _own_turn(user)[1:]):
            yield SESSION, f"the stored turn of {user.plan.id} differs from its result"


def check_keys(effects):
    jobs = defaultdict(set)
    for lines in effects.values():
        for line in lines:
            jobs[line["key"]].add(line["job"])
    for key, sharing in jobs.items():
        if len(sharing) > 1:
            yield UNTRUE, f"the different calls {sorted(sharing)} share the idempotency key {key!r}"


def check_tasks(history):
    """A workflow task that failed on a worker's replay is a fault, even if a later try got through."""
    for event in history.events:
        failed = event.workflow_task_failed_event_attributes
        if failed.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR:
            yield REPLAY, f"event {event.event_id} of {history.workflow_id}: {failed.failure.message}"


def _openings(messages):
    return [each.content.split()[1] for each in messages if each.role == "user" and each.content.startswith("task ")]


def _own_turn(user):
    messages = list(user.outcome.messages)
    opening = [i for i, each in enumerate(messages) if each.role == "user" and each.content == user.plan.task.message]
    return messages[opening[0] :] if opening else []


def _may_fail(user):
    if user.retried:  # The next turn can take the session between retry() and the run's opening.
        return user.plan.session and isinstance(user.outcome, SessionBusyError | RunConflictError)
    return isinstance(user.outcome, ProviderError) and "on purpose" in str(user.outcome)


def _ending(user, events, model):
    outcome, status = user.outcome, "completed"
    if isinstance(outcome, RunCancelledError) and user.cancelled:
        status = "cancelled"
    elif _may_fail(user):
        status = "failed"
    elif isinstance(outcome, BideError):
        yield ERROR, f"the run ended in {outcome!r}"
        return
    elif outcome.content not in model.said[user.plan.id]:
        yield UNTRUE, f"the model never gave the answer {outcome.content!r}"
    elif not _own_turn(user):
        yield UNTRUE, "the result lacks the message that the run was started with"
    if [each.status for each in events if each.type == "end"] != [status] or events[-1].type != "end":
        yield STREAM, f"the events do not close with one end that says {status}"


def _pairs(user, events, model):
    calls = Counter(each.call_id for each in events if each.type == "tool_call")
    results = [each for each in events if each.type == "tool_result"]
    if calls != Counter(each.call_id for each in results) or max(calls.values(), default=1) > 1:
        yield UNPAIRED, f"the calls are {sorted(calls.elements())}, the results {[each.call_id for each in results]}"
    for each in results:
        # An inline model call may belong to a workflow task that the server then threw away.
        if (each.subagent or user.plan.agent != "batch") and model.told[each.call_id] - {each.content}:
            yield UNTRUE, f"the model and the events have different results for {each.call_id}"
    turn, waiting = _own_turn(user), []
    for message in turn:
        if message.role == "tool" and waiting[:1] == [message.call_id]:
            waiting.pop(0)
        elif waiting or message.role == "tool":
            break
        else:
            waiting = [call.id for call in getattr(message, "tool_calls", ())]
    else:
        message = None
    if waiting or message:
        yield UNPAIRED, f"the messages have a result out of place, or none for {waiting}"
    own = {(each.call_id, each.status, each.content) for each in results if not each.subagent}
    if own != {(each.call_id, each.status, each.content) for each in turn if each.role == "tool"}:
        yield UNTRUE, "the messages and the events have different results"


def _steering(user):
    turn = _own_turn(user)
    places = [i for i, each in enumerate(turn) if each.role == "user" and each.content == user.steering]
    completed = not isinstance(user.outcome, BideError)
    if len(places) > (user.steered != "refused") or (user.steered == "accepted" and completed and not places):
        yield STEERING, f"a message that was {user.steered} is in the conversation {len(places)} times"
    elif places and completed and not any(each.role == "assistant" for each in turn[places[0] :]):
        yield STEERING, "no model call followed a message"


def _stream(user, events):
    whole = _texts(events)
    replies = [each.content for each in _own_turn(user) if each.role == "assistant"]
    if [text for (subagent, _), text in whole.items() if not subagent] != replies:
        yield STREAM, f"the text events give {list(whole.values())}, and the replies are {replies}"
    if not user.plan.streamed:
        return
    if (live := _texts(user.read)) != whole:
        yield STREAM, f"a reader who left and rejoined has {list(live.values())}, and not {list(whole.values())}"
    if (live := _happenings(user.read)) != (late := _happenings(events)):
        yield STREAM, f"a reader who left and rejoined had {live}, and one who came after the end had {late}"


def _texts(events):
    texts = {}
    for each in events:
        if each.type == "text":
            texts[each.subagent, each.reply_id] = texts.get((each.subagent, each.reply_id), "") + each.text
        elif each.type == "restart":
            texts.pop((each.subagent, each.reply_id), None)
    return texts


def _happenings(events):
    """Sorted, since agents that work side by side may be told in either order."""
    return sorted(
        (each.type, each.interrupt.id if each.type == "interrupt" else getattr(each, "call_id", None) or each.outcome)
        for each in events
        if each.type in ("tool_call", "tool_result", "interrupt", "answer")
    )


def _answers(user, events, verdicts):
    asked = Counter(each.interrupt.id for each in events if each.type == "interrupt")
    if asked != Counter(each.interrupt_id for each in events if each.type == "answer") or user.answers.keys() - asked:
        yield ANSWER, f"the interrupts {sorted(asked | Counter(user.answers.keys()))} do not have one verdict each"
        return
    for interrupt, sent in user.answers.values():
        verdict, fates = verdicts[interrupt.id], {each.by: each.fate for each in sent}
        story = f"{interrupt.arguments['job']} was {verdict.outcome} by {verdict.by}, and its answerers heard {fates}"
        if any((fate == "won") != (by == verdict.by) for by, fate in fates.items() if fate != "unsure"):
            yield ANSWER, story
        elif verdict.outcome == "expired":
            in_time = (each.settled_at < interrupt.expires_at for each in sent if each.settled_at)
            if not interrupt.expires_at or any(in_time):
                yield ANSWER, story
        elif (verdict.outcome == "withdrawn" and not user.cancelled) or (
            verdict.outcome != "withdrawn" and verdict.by not in fates
        ):
            yield ANSWER, story


def _delegation(user, job, results, model):
    for result in results:
        if result.status == "ok" and result.content not in model.said[job.name]:
            yield UNTRUE, f"subagent {job.name} never gave the answer {result.content!r}"
        elif result.status != "ok" and not user.cancelled:
            yield ERROR, f"subagent {job.name} ended in {result.status}: {result.content}"
        elif result.status == "cancelled" and model.said[job.name]:
            yield UNTRUE, f"subagent {job.name} worked, and its result says that it never began"


def _effects(user, job, results, effects):
    done = [each for each in results if each.status == "ok" or "ConnectionResetError" in each.content]
    possible = len(done) + sum(each.status == "unknown" for each in results)
    if len(effects) < len(done):
        yield UNTRUE, "a result tells of an effect that never was"
    # An inline call is made again whenever its workflow task is, and a lost task leaves no trace of it.
    if job.tool != "peek" and effects and not possible:
        yield UNTRUE, "no result admits to the effect"
    elif job.tool not in ("peek", "wire") and len(effects) > possible * (3 if job.tool == "fetch" else 1):
        yield REPEATED, "there are more effects than calls that ran"
    if job.tool != "peek" and len({each["key"] for each in effects}) > 1:
        yield REPEATED, "a repeat had another idempotency key"
    receipts = {f"{BULK} " * (job.tool == "export") + f"receipt {each['receipt']}" for each in effects}
    if any(each.status == "ok" and each.content.rpartition("\n")[2] not in receipts for each in results):
        yield UNTRUE, "a result is not what its tool returned"
    if not user.cancelled and any(each.status == "cancelled" for each in results):
        yield UNTRUE, "nobody cancelled the run"


def _consent(user, job, results, effects, verdicts):
    approvals = []
    refusals = sum(
        each.shown["job"] == job.name and each.outcome in ("rejected", "expired") for each in verdicts.values()
    )
    for interrupt, sent in user.answers.values():
        if interrupt.arguments["job"] == job.name and (verdict := verdicts.get(interrupt.id)):
            winners = [each for each in sent if each.fate == "won" or (each.fate, each.by) == ("unsure", verdict.by)]
            approvals += [(each.amount, each.value) for each in winners if each.approves]
    unasked = [] if job.tool in ("refund", "quiz") else [(job.amount, None)]
    if job.tool in ("refund", "quiz", "wire") and len(effects) > len(unasked + approvals):
        yield UNAPPROVED, f"the approvals were {approvals}"
    elif any(
        each["run"] != user.plan.id or (each["amount"], each["answer"]) not in unasked + approvals for each in effects
    ):
        yield ANSWER, f"the approvals were {approvals}"
    if sum(each.status == "rejected" for each in results) > refusals:
        yield ANSWER, "nobody rejected it"
