"""A line over training steps, with margins and ticks that suit a small terminal."""

from collections.abc import Sequence

from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget


class _Ticks(NumericAxisFormatter):
    def __init__(self, most: int, form: str) -> None:
        self._most, self._form = max(2, most), form

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return super().get_ticks(min_, max_, min(max_ticks, self._most))

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        # The margin would cut a long label short, into another number.
        return [label if len(label := format(tick, self._form)) < 7 else f"{tick:.0e}" for tick in ticks]


class _StepTicks(_Ticks):
    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [f"{tick:,.0f}" if tick == round(tick) else "" for tick in ticks]


class Curve(PlotWidget, can_focus=False):
    DEFAULT_CSS = """
    Curve > .plot--axis { color: $panel-lighten-1; }
    Curve > .plot--tick { color: $foreground-darken-3; text-style: none; }
    """

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        # Before mounting: the canvas does not follow a later change of margin.
        self.set_reactive(PlotWidget.margin_top, 0)
        self.set_reactive(PlotWidget.margin_bottom, 1)
        self.set_reactive(PlotWidget.margin_left, 7)

    def on_resize(self) -> None:
        self.set_x_formatter(_StepTicks(self.size.width // 10, ""))
        self.set_y_formatter(_Ticks(self.size.height // 2, ".4g"))

    def draw(self, points: list[tuple[int, float]], total_steps: int | None) -> None:
        steps, losses = zip(*points, strict=True)
        self.clear()
        self.plot(steps, losses, line_style=self.app.theme_variables["text-primary"], hires_mode=HiResMode.BRAILLE)
        # The whole run, where the curve would fill enough of it to be read.
        whole = total_steps is not None and steps[0] * 2 < steps[-1] <= total_steps < 50 * steps[-1]
        self.set_xlimits(*((0, total_steps) if whole else (None, None)))
