"""Known log messages, as data: see data/signatures/."""

import re
from functools import cache
from typing import Literal

import msgspec
from msgspec import Struct

from ...core.shell import Shell, quote
from ..findings import Evidence, Finding, Fix, Severity
from ..tables import read_tables

# cause: a first cause. clue: says how the run died but not why. echo: reports a failure that happened elsewhere.
# warning: worth knowing, but no failure. harmless: only looks like an error.
Role = Literal["cause", "clue", "echo", "warning", "harmless"]

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Signature(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    id: str
    role: Role = "cause"
    keywords: list[str]  # a line must hold one of these, to the letter
    pattern: str = ""  # and match this; its named groups fill the {placeholders}
    after: str = ""  # and this must match in the line or the few dozen before it
    general: bool = False  # tried only when no more specific signature matches
    title: str
    cause: str = ""
    fixes: list[Fix] = []
    example: str

    def finding(self, severity: Severity, values: dict[str, str], evidence: list[Evidence], shell: Shell) -> Finding:
        def words(text: str) -> str:
            return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

        def command(text: str) -> str:
            # Log text is quoted as it enters a command.
            return _PLACEHOLDER.sub(lambda found: quote(values.get(found[1], found[0]), shell), text)

        fixes = [
            Fix(summary=words(fix.summary), commands=[command(one) for one in fix.commands], recipe=fix.recipe)
            for fix in self.fixes
        ]
        return Finding(
            id=self.id,
            severity=severity,
            title=words(self.title),
            cause=words(self.cause),
            evidence=evidence,
            fixes=fixes,
        )


@cache
def signatures() -> list[Signature]:
    """In the order in which they are tried."""
    tables = read_tables("signatures/*.toml")
    loaded = [one for table in tables for one in msgspec.convert(table["signature"], list[Signature])]
    return sorted(loaded, key=lambda signature: (signature.general, signature.role != "harmless"))
