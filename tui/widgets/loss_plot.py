"""The panel that holds the loss curve."""

import math
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from ...core.progress import thin_out

if TYPE_CHECKING:
    from .curve import Curve

_MOST_POINTS = 400  # a redraw slows with every point, and a terminal shows no more
_LARGEST = 1e30
_REDRAW_SECONDS = 1.0  # drawing competes with the training for the CPU


class LossPlot(Container):
    DEFAULT_CSS = """
    LossPlot { border: round $panel-lighten-1; border-title-color: $text-muted; border-subtitle-color: $text-error; }
    LossPlot > .waiting { height: 1fr; content-align: center middle; color: $text-muted; }
    """

    def __init__(self) -> None:
        super().__init__()
        self.border_title = "Loss"
        self.points: list[tuple[int, float]] = []
        self._total_steps: int | None = None
        self._drawn: list[tuple[int, float]] = []
        self._curve: Curve | None = None

    def compose(self) -> ComposeResult:
        yield Static("The curve appears when training starts.", classes="waiting")

    def on_mount(self) -> None:
        self.set_interval(_REDRAW_SECONDS, self._draw)

    def show(self, points: list[tuple[int, float]], total_steps: int | None) -> None:
        self.points, self._total_steps = points, total_steps
        if not (points and self._drawn):
            self._draw()

    def _draw(self) -> None:
        if self.points == self._drawn:
            return
        self._drawn = self.points
        finite = thin_out([point for point in self.points if abs(point[1]) < _LARGEST], _MOST_POINTS)
        broken = next((point for point in self.points if not math.isfinite(point[1])), None)
        self.border_subtitle = f"{broken[1]} at step {broken[0]}" if broken else ""
        has_curve = len(finite) >= 2
        self.query_one(".waiting").display = not has_curve
        if has_curve and self._curve is None:
            from .curve import Curve  # it brings numpy, which would slow every start

            self._curve = Curve()
            self.mount(self._curve)
        if self._curve is not None:
            self._curve.display = has_curve
            if has_curve:
                self._curve.call_after_refresh(self._curve.draw, finite, self._total_steps)
