"""The end of a log, following it unless the user has scrolled up."""

from collections import deque

from textual import events
from textual.widgets import RichLog

from ..render import plain

_MOST_LINES = 1000
_LONGEST_LINE = 1000


class LogPane(RichLog):
    DEFAULT_CSS = """
    LogPane, LogPane:focus { background: transparent; background-tint: transparent; }
    LogPane { border: round $panel-lighten-1; border-title-color: $text-muted; border-subtitle-color: $text;
              padding: 0 1; overflow-x: hidden; scrollbar-size-vertical: 1; }
    LogPane:focus { border: round $primary; }
    """

    def __init__(self) -> None:
        super().__init__(wrap=True, min_width=1, max_lines=4 * _MOST_LINES, auto_scroll=False)
        self.border_title = "Log"
        self.text_lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._drawn_width = 0
        self._unfinished = ""

    def reset(self) -> None:
        self.text_lines.clear()
        self.clear()

    def extend(self, lines: list[str], unfinished: str = "") -> None:
        if unfinished != self._unfinished:
            self._unfinished = unfinished
            self.border_subtitle = plain(unfinished[:200])
        lines = [line[:_LONGEST_LINE] for line in lines]
        self.text_lines.extend(lines)
        if not self.size.width:
            self._drawn_width = 0  # hidden: draw it all when it is shown
        elif not self._drawn_width:
            self._redraw()
        elif lines:
            self._draw(lines, follow=self.is_vertical_scroll_end)

    def on_resize(self, event: events.Resize) -> None:
        if self.size.width != self._drawn_width:
            self.call_after_refresh(self._redraw)
        else:
            self.scroll_end(animate=False)

    def on_show(self) -> None:
        self.call_after_refresh(self._redraw)

    def _redraw(self) -> None:
        """RichLog wraps a line once, as it is written."""
        if self.size.width and self.size.width != self._drawn_width:
            self._drawn_width = self.size.width
            self.clear()
            self._draw(list(self.text_lines), follow=True)

    def _draw(self, lines: list[str], *, follow: bool) -> None:
        if lines:
            self.write(plain("\n".join(lines)), width=self.scrollable_content_region.width, scroll_end=follow)
