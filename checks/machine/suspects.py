"""A fault that is seen without importing anything, and that may turn out to be why an import fails."""

import re

from msgspec import Struct

from ..findings import Finding


class Suspect(Struct, kw_only=True, frozen=True):
    finding: Finding  # as it reads when no import confirms it
    signs: str = ""  # a pattern that a failure's message or frames match if this is the cause
    breaks: tuple[str, ...] = ()  # modules for which any failure is taken to be this one's doing
    cleared_by: str | None = None  # a module whose good import proves the suspicion wrong

    def explains(self, module: str, failure: str) -> bool:
        return module in self.breaks or bool(self.signs and re.search(self.signs, failure))
