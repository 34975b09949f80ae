"""The loss curve."""

import math

from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from ...core.progress import thin_out

_MOST_POINTS = 400  # a redraw slows with every point, and a terminal shows no more
_LARGEST = 1e30


class LossPlot(Container):
    DEFAULT_CSS = """
    LossPlot { border: round $border-blurred; border-title-color: $text-muted; border-subtitle-color: $error; }
    LossPlot > .waiting { height: 1fr; content-align: center middle; color: $text-muted; }
    LossPlot PlotWidget > .plot--axis { color: $panel-lighten-2; }
    LossPlot PlotWidget > .plot--tick { color: $text-muted; text-style: none; }
    """

    def __init__(self) -> None:
        super().__init__()
        self.border_title = "Loss"
        self.points: list[tuple[int, float]] = []

    def compose(self) -> ComposeResult:
        yield Static("The curve appears when training starts.", classes="waiting")

    def show(self, points: list[tuple[int, float]], total_steps: int | None) -> None:
        if points == self.points:
            return
        self.points = points
        finite = thin_out([point for point in points if abs(point[1]) < _LARGEST], _MOST_POINTS)
        broken = next((point for point in points if not math.isfinite(point[1])), None)
        self.border_subtitle = f"{broken[1]} at step {broken[0]}" if broken else ""
        self.query_one(".waiting").display = len(finite) < 2
        self.query("PlotWidget").set(display=len(finite) >= 2)
        if len(finite) >= 2:
            self._draw(finite, total_steps)

    def _draw(self, points: list[tuple[int, float]], total_steps: int | None) -> None:
        # Imported here because it brings numpy, which would slow every start.
        from textual_plot import HiResMode, PlotWidget

        if self.query(PlotWidget):
            plot = self.query_one(PlotWidget)
        else:
            plot = PlotWidget(allow_pan_and_zoom=False)
            plot.can_focus = False
            self.mount(plot)
        steps, losses = zip(*points, strict=True)

        def draw() -> None:
            plot.margin_top, plot.margin_bottom, plot.margin_left = 0, 1, 6
            plot.clear()
            plot.plot(steps, losses, line_style=self.app.current_theme.primary, hires_mode=HiResMode.BRAILLE)
            # The whole run where the curve would fill enough of it to be read.
            plot.set_xlimits(0, total_steps if total_steps and total_steps < 50 * steps[-1] else None)

        plot.call_after_refresh(draw)
