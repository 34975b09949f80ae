"""The row of keys at the bottom of the screen."""

from textual.widgets import Footer


class KeyFooter(Footer):
    """Textual's own makes every key anew whenever one may have changed, which takes longer than the rest of a paint."""

    _keys_shown: object = None

    async def recompose(self) -> None:
        keys = [(one.binding, one.enabled) for one in self.screen.active_bindings.values() if one.binding.show]
        if keys != self._keys_shown:
            self._keys_shown = keys
            await super().recompose()
