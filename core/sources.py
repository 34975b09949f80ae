"""One stage's output, or someone else's log: its newest lines at once, and its whole history behind."""

import re
import time
from pathlib import Path

from msgspec.structs import replace

from .formats.lines import is_whole
from .progress import ProgressTracker, Training
from .series import Points
from .tail import Tail

_BACKLOG = 2 << 20


class _Reader:
    """Feeds a tracker from a file. An unfinished line that was believed is not fed again when its break comes."""

    def __init__(self, tracker: ProgressTracker, *, is_stream: bool) -> None:
        self.tracker = tracker
        self._read = tracker.read_metric if is_stream else tracker.read_log_line
        self._believed = ""

    def feed(self, lines: list[str], unfinished: str = "") -> None:
        if lines and self._believed:
            lines, self._believed = [lines[0].removeprefix(self._believed), *lines[1:]], ""
        for line in lines:
            self._read(line)
        drawn, _, last = unfinished.rpartition("\r")
        believed = unfinished if is_whole(last) else drawn
        if believed and believed != self._believed:
            self._read(believed.removeprefix(self._believed))
            self._believed = believed


class _Followed:
    """A file is read twice over: every byte in order, and, while that lags, its end as a preview."""

    def __init__(self, path: Path, tracker: ProgressTracker, *, is_stream: bool) -> None:
        self.end, self.whole = Tail(path, backlog=_BACKLOG), Tail(path, backlog=None)
        self.exact = _Reader(tracker, is_stream=is_stream)
        self.preview: _Reader | None = None
        self._is_stream = is_stream

    def read(self, seconds: float) -> list[str]:
        deadline, was_current = time.monotonic() + seconds, self.whole.position > 0 and not self.whole.is_behind
        lines = self.end.read_lines()
        while True:
            restarts, piece = self.whole.restarts, self.whole.read_lines()
            if self.whole.restarts != restarts:
                self.exact.tracker.start_over()
            self.exact.feed(piece, "" if self.whole.is_behind else self.whole.unfinished)
            if not self.whole.is_behind or time.monotonic() > deadline:
                break
        if not self.whole.is_behind:
            self.preview = None
            if was_current and lines:
                self.exact.tracker.note_time(self.whole.modified or time.time())
        else:
            self.preview = self.preview or _Reader(self.exact.tracker.for_later_part(), is_stream=self._is_stream)
            self.preview.feed(lines, self.end.unfinished)
        return lines


class Source:
    def __init__(
        self, log: Path, metrics: Path | None = None, pattern: re.Pattern[str] | None = None, *, keeps_all: bool = False
    ) -> None:
        self._log = _Followed(log, ProgressTracker(pattern, keeps_all=keeps_all), is_stream=False)
        self._stream = _Followed(metrics, ProgressTracker(keeps_all=keeps_all), is_stream=True) if metrics else None

    @property
    def log(self) -> Tail:
        return self._log.end

    @property
    def last_output(self) -> float | None:
        return max(filter(None, (self.log.modified, self._stream.end.modified if self._stream else None)), default=None)

    @property
    def fraction_read(self) -> float:
        whole = self._believed().whole
        return whole.position / whole.size if whole.is_behind else 1.0

    def read(self, seconds: float) -> list[str]:
        """The log's new lines. About `seconds` at the most go into its history."""
        if self._stream:
            self._stream.read(seconds)
        return self._log.read(seconds) if self._believed() is self._log else self.log.read_lines()

    def training(self) -> tuple[Training, tuple[int, int] | None]:
        """With the steps between which the history is not read yet."""
        followed = self._believed()
        exact = followed.exact.tracker.training()
        if followed.preview is None:
            return exact, None
        latest = followed.preview.tracker.training()
        curves = {name: exact.curves.get(name, Points()).then(end) for name, end in latest.curves.items()}
        start = min((points.steps[0] for points in latest.curves.values()), default=0)
        read_up_to = max((points.steps[-1] for points in exact.curves.values()), default=0)
        return replace(latest, curves=exact.curves | curves), (read_up_to, start)

    def _believed(self) -> _Followed:
        return self._stream if self._stream and self._stream.exact.tracker.has_stream else self._log
