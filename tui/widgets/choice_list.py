"""A list in which a click only looks, and Enter or a double click acts."""

from textual import events
from textual.widgets import OptionList


class ChoiceList(OptionList):
    DEFAULT_CSS = """
    ChoiceList, ChoiceList:focus { padding: 0; background: transparent; background-tint: transparent; }
    ChoiceList { border: round $panel-lighten-1; scrollbar-size-vertical: 1; }
    ChoiceList { text-wrap: nowrap; text-overflow: ellipsis; }
    ChoiceList:focus { border: round $primary; }
    ChoiceList:focus > .option-list--option-highlighted { background: $primary 40%; color: $foreground; }
    """

    async def _on_click(self, event: events.Click) -> None:
        event.prevent_default()
        if (index := event.style.meta.get("option")) is not None:
            self.highlighted = index
            if event.chain > 1:
                self.action_select()
