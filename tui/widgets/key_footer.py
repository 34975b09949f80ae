"""The row of keys at the bottom of the screen."""

from collections.abc import Sequence

from textual.binding import Binding
from textual.widgets import Footer


class KeyFooter(Footer):
    """Textual's own makes every key anew whenever one may have changed, which takes longer than the rest of a paint."""

    _keys_shown: Sequence[tuple[Binding, bool]] | None = None

    async def recompose(self) -> None:
        keys = [(one.binding, one.enabled) for one in self.screen.active_bindings.values() if one.binding.show]
        if keys != self._keys_shown:
            self._keys_shown = keys
            self._squeeze_to_fit()
            await super().recompose()

    def on_resize(self) -> None:
        self._squeeze_to_fit()

    def _squeeze_to_fit(self) -> None:
        labels = (f" {self.app.get_key_display(key)} {key.description} " for key, _ in self._keys_shown or ())
        self.compact = len("".join(labels).rstrip()) > self.app.size.width
