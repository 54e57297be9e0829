"""Ways to break a promise inside the soak's own workers, to show that its checks can fail."""

from unittest.mock import patch

from bide.agents.tools import Tool
from bide.core.interrupts import Ledger
from bide.store.sessions import Lease


def retry_any_tool():
    invoke = Tool.invoke

    async def twice(*args):
        try:
            return await invoke(*args)
        except ConnectionError:
            return await invoke(*args)

    return patch.object(Tool, "invoke", lambda tool, *args: (invoke if tool.is_sync else twice)(tool, *args))


def take_no_for_yes():
    judge = Ledger.judge

    def lenient(ledger, outcome, signal, at):
        is_yes_or_no = ledger.open[signal.interrupt_id].answer_schema is None
        return judge(ledger, "approved" if is_yes_or_no else outcome, signal, at)

    return patch.object(Ledger, "judge", lenient)


def drop_edits():
    return patch("bide.core.interrupts._checked_edit", return_value=None)


def forget_turns():
    return patch.object(Lease, "save")


SABOTAGES = {"retry": retry_any_tool, "approval": take_no_for_yes, "edit": drop_edits, "session": forget_turns}
