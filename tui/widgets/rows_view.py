"""A widget that shows rows, and repaints only those that changed."""

from collections.abc import Callable
from itertools import zip_longest
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from ..drawing.rows import Row

_COLOURS = ("frame", "muted", "faint", "accent", "violet", "amber", "good", "warn", "bad")


class RowsView(Widget):
    """Give it `draw`, which takes the width and height, or override `rows_for`."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"rows--{name}" for name in _COLOURS}
    DEFAULT_CSS = """
    RowsView > .rows--frame { color: $foreground 25%; }
    RowsView > .rows--muted { color: $foreground 65%; }
    RowsView > .rows--faint { color: $text-primary 45%; }
    RowsView > .rows--accent { color: $text-primary; }
    RowsView > .rows--violet { color: #b79cf0; }
    RowsView:light > .rows--violet { color: #6b3fb8; }
    RowsView > .rows--amber { color: $text-accent; }
    RowsView > .rows--good { color: $text-success; }
    RowsView > .rows--warn { color: $text-warning; }
    RowsView > .rows--bad { color: $text-error; }
    """
    ALLOW_SELECT = False

    def __init__(
        self, draw: Callable[[int, int], list[Row]] | None = None, *, id: str | None = None, fits_rows: bool = False
    ) -> None:
        super().__init__(id=id)
        self._draw, self._fits_rows = draw, fits_rows
        self._rows: list[Row] = []
        self._drawn_for = (0, 0)
        self._rich_styles: dict[str, Style] = {}

    def rows_for(self, width: int, height: int) -> list[Row]:
        return self._draw(width, height) if self._draw else []

    def redraw(self) -> None:
        before, (width, height) = self._rows, self._draw_rows()
        pairs = enumerate(zip_longest(before, self._rows))
        if changed := [Region(0, y, width, 1) for y, (old, new) in pairs if old != new and y < height]:
            self.refresh(*changed)

    def _draw_rows(self) -> tuple[int, int]:
        width, height = self._drawn_for = self.size
        if width:  # else it is hidden, and is drawn when it is next painted
            count, self._rows = len(self._rows), self.rows_for(width, height)
            if self._fits_rows and len(self._rows) != count:
                self.styles.height = max(1, len(self._rows))
        return width, height

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_for != self.size:
            self._draw_rows()
            self._styles_cache.clear()
        return super().render_lines(crop)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._rich_styles.clear()

    def render_line(self, y: int) -> Strip:
        styles = self._rich_styles
        row = self._rows[y] if y < len(self._rows) else []
        segments = [Segment(text, styles.get(name) or self._rich_style(name)) for text, name in row if text]
        return Strip(segments).adjust_cell_length(self._drawn_for[0], styles.get("") or self._rich_style(""))

    def _rich_style(self, names: str) -> Style:
        style = self.rich_style
        for name in names.split():
            is_colour = name in _COLOURS
            style += (
                Style(color=self.get_component_rich_style(f"rows--{name}").color) if is_colour else Style.parse(name)
            )
        self._rich_styles[names] = style
        return style
