"""The GPUs, beside the CPU, RAM, disk and network."""

import time

from textual import events

from ...core.trends import Machine
from ..drawing.machine import draw_machine
from ..drawing.rows import Row
from .rows_view import RowsView


class Resources(RowsView):
    def __init__(self) -> None:
        super().__init__()
        self.machine: Machine | None = None
        self.in_full = False
        self._skipped = 0  # rows scrolled away

    def show(self, machine: Machine | None) -> None:
        if machine is not self.machine:
            self.machine = machine
            self.redraw()

    def rows_for(self, width: int, height: int) -> list[Row]:
        rows = draw_machine(self.machine, width, height, time.time(), in_full=self.in_full) if self.machine else []
        self._skipped = max(0, min(self._skipped, len(rows) - height))
        rows = rows[self._skipped :]
        if len(rows) > height:
            rows[height - 1] = [(f"↓ {len(rows) - height + 1} more rows".center(width), "muted")]
        return rows

    def move(self, rows: int) -> None:
        self._skipped += rows
        self.redraw()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.move(3)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.move(-3)
