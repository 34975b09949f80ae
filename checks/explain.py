"""Logs in, findings out: the first cause, then what followed it and what is harmless."""

from collections.abc import Iterable

from msgspec.structs import replace

from ..core.logs import Log
from ..core.shell import Shell
from .findings import Finding, Fix, Severity
from .logs.events import Event, read_events
from .logs.gpu_memory import refine_out_of_memory

UNRECOGNISED = "unrecognised"
_MOST_LISTED = 6


def explain_logs(logs: Iterable[Log], *, python: str = "python", shell: Shell = "sh") -> list[Finding]:
    """`python` and `shell` are those that the suggested commands are written for."""
    events = [event for log in logs for event in read_events(log)]

    def describe(event: Event, severity: Severity) -> Finding:
        if event.signature is None:
            return _unrecognised(event)
        finding = event.signature.finding(severity, {**event.values, "python": python}, [event.evidence], shell)
        return refine_out_of_memory(finding) if finding.id == "memory.gpu" else finding

    findings = []
    if root := _root(events):
        finding = describe(root, "error")
        findings.append(
            replace(finding, cause=f"{finding.cause} First seen on rank {root.rank}.") if root.rank else finding
        )
    warnings = {event.signature.id: event for event in reversed(events) if event.signature and event.kind == "warning"}
    findings += [describe(event, "warning") for event in reversed(warnings.values())]
    if others := [event for event in events if event is not root and event.kind not in ("warning", "harmless")]:
        findings.append(
            Finding(
                id="log.other-errors",
                severity="info",
                title="Other errors in the log",
                cause="These often follow from the first cause. Mend that, and look at them only if they stay.",
                evidence=[event.evidence for event in others[:_MOST_LISTED]],
            )
        )
    if harmless := [event for event in events if event.kind == "harmless"][:_MOST_LISTED]:
        findings.append(
            Finding(
                id="log.harmless",
                severity="info",
                title="Lines that look alarming but are harmless",
                cause=" ".join(dict.fromkeys(f"{event.signature.title}." for event in harmless if event.signature)),
                evidence=[event.evidence for event in harmless],
            )
        )
    return findings


def _root(events: list[Event]) -> Event | None:
    def first(*kinds: str, source: str | None = None) -> Event | None:
        return next((one for one in events if one.kind in kinds and source in (None, one.evidence.source)), None)

    earliest = first("cause", "exception")
    if earliest and earliest.kind == "exception":
        # An unknown exception that comes after a time-out or a kill in the same log is its aftermath.
        return first("clue", "exception", source=earliest.evidence.source)
    return earliest or first("clue") or first("complaint") or first("echo")


def _unrecognised(event: Event) -> Finding:
    text = event.evidence.text
    return Finding(
        id=UNRECOGNISED,
        severity="error",
        title=text if len(text) <= 120 else text[:119] + "…",
        cause="This is the first real error in the log. trainwright does not know it, and so offers no diagnosis.",
        evidence=[event.evidence],
        fixes=[Fix(summary="Start from this line and the ones just above it, not from the last error.")],
    )
