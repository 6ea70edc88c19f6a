"""Shows pulls on stderr: bars on a terminal, and an occasional plain line anywhere else.

It imports rich only once a pull has lasted long enough for anyone to see a bar.
"""

import sys
import time

from fetchd.cli import output
from fetchd.cli.options import Invocation
from fetchd.display.progress import Board, Row
from fetchd.errors import FetchdError
from fetchd.events import Event, Finished, Notice

BARS_AFTER_SECONDS = 0.25
FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 2, 60


class Tracker(Row):
    """A row that also prints its pull's warnings and its end."""

    def __init__(self, display: "Display", source: str) -> None:
        super().__init__(source)
        self._display = display
        self._started = time.monotonic()

    def __call__(self, event: Event) -> None:
        super().__call__(event)
        match event:
            case Notice():
                self._display.warn(event.message)
            case Finished():
                self.is_over = True
                self._display.tell(f"{event.url}: {self._summary(event)}")

    def _summary(self, event: Finished) -> str:
        if event.outcome != "downloaded":
            return event.outcome
        size = output.format_size(event.downloaded_bytes)
        action = f"downloaded {size}" if event.downloaded_bytes else "cached"
        return f"{action} in {time.monotonic() - self._started:.1f} s"


class Display(Board):
    """Shows the running pulls. While it is open, whatever else goes to stderr goes through it."""

    def __init__(self, invocation: Invocation) -> None:
        super().__init__()
        self._invocation = invocation

    def tracker(self, source: str) -> Tracker:
        self.rows.append(tracker := Tracker(self, source))
        return tracker

    def tell(self, message: str) -> None:
        with self.erased():
            self._invocation.tell(message)

    def warn(self, message: str) -> None:
        with self.erased():
            output.warn(message, as_json=self._invocation.json)

    def fail(self, error: FetchdError) -> None:
        with self.erased():
            output.report_error(error, as_json=self._invocation.json)

    def _paint(self) -> None:
        if not self._invocation.shows_progress:
            return
        if not sys.stderr.isatty():
            self._print_lines()
        elif not self._closed.wait(BARS_AFTER_SECONDS):
            from fetchd.display.bars import Bars

            self._animate(Bars())

    def _print_lines(self) -> None:
        silence = FIRST_LINE_SECONDS
        while not self._closed.wait(silence):
            silence = min(2 * silence, LONGEST_SILENCE_SECONDS)
            for row in self._running():
                reason = f" ({row.status.state}: {row.status.message})" if row.status else ""
                self.tell(f"{row.label}: {row.amount()}{reason}")
