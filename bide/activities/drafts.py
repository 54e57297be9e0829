"""Collect a reply as it is written, for the heartbeats that carry it to readers."""

import secrets
import threading

from bide.core.protocol import FINAL_ANSWER, Draft, OutputSpec

# A heartbeat stays small. A reader that is further behind than this gets the rest with the finished reply.
_WINDOW = 4_000


class DraftWriter:
    def __init__(self, output: OutputSpec | None) -> None:
        self._output = output
        self._lock = threading.Lock()
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._id = secrets.token_hex(4)
            self._pieces: tuple[list[str], list[str]] = ([], [])
            self._lengths = [0, 0]

    def listen(self, tool: str | None, piece: str) -> None:
        mode = self._output.mode if self._output else None
        is_output = tool == FINAL_ANSWER if mode == "tool" else tool is None and mode is not None
        with self._lock:
            for channel, wanted in enumerate((tool is None, is_output)):
                if wanted:
                    self._pieces[channel].append(piece)
                    self._lengths[channel] += len(piece)

    def draft(self) -> Draft | None:
        with self._lock:
            for pieces in self._pieces:
                pieces[:] = ["".join(pieces)[-_WINDOW:]]
            (text,), (output,) = self._pieces
            if not (text or output):
                return None
            return Draft(
                id=self._id,
                text=text,
                text_at=self._lengths[0] - len(text),
                output=output,
                output_at=self._lengths[1] - len(output),
                wrapped=bool(self._output and self._output.wrapped),
            )
