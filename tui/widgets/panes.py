"""A container that its children cover entirely."""

from textual.containers import Container


class Panes(Container):
    BLANK = True  # else Textual styles each of its hidden lines at every paint
