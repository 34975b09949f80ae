"""Run the probes side by side, and hand over the Facts as they grow."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from .facts import Fact, Facts, observed, present
from .observe.cuda import probe_driver, probe_toolkits
from .observe.host import probe_host
from .observe.modules import probe_modules
from .observe.pip import probe_pip_command, probe_pip_settings
from .observe.python import IMPORTS, probe_import, probe_python

DEFAULT_TIMEOUT = 90.0  # a first `import torch` from a cluster's file system can take a minute


def stream_facts(python: str, *, quick: bool = False, timeout: float = DEFAULT_TIMEOUT) -> Iterator[Facts]:
    """Yield fuller Facts after each probe. `quick` imports nothing of the target's."""
    finished: queue.SimpleQueue[tuple[str, Fact[Any]]] = queue.SimpleQueue()
    pending: list[str] = []

    def start(name: str, probe: Callable[[], Fact[Any]]) -> None:
        pending.append(name)
        threading.Thread(target=lambda: finished.put((name, _guarded(probe))), daemon=True).start()

    # The host comes first, since every finding words its commands for that host's shell.
    facts = Facts(target=python, quick=quick, host=_guarded(probe_host))
    start("python", partial(probe_python, python, timeout))
    start("driver", partial(probe_driver, timeout))
    start("toolkits", partial(probe_toolkits, python, timeout))
    start("modules", partial(probe_modules, timeout))
    start("pip_command", partial(probe_pip_command, timeout))
    start("pip_settings", partial(probe_pip_settings, python, timeout))
    while pending:
        name, fact = finished.get()
        pending.remove(name)
        if name in IMPORTS:
            facts = replace(facts, imports={**facts.imports, name: fact})
        else:
            facts = replace(facts, **{name: fact})
        if name == "python" and not quick and (found := present(facts.python)):
            absent: dict[str, Fact[Any]] = {one: observed("absent") for one in IMPORTS if one not in found.modules}
            facts = replace(facts, imports=absent)
            for module in (one for one in IMPORTS if one not in absent):
                start(module, partial(probe_import, python, module, timeout))
        yield replace(facts, pending=list(pending))


def gather_facts(python: str, *, quick: bool = False, timeout: float = DEFAULT_TIMEOUT) -> Facts:
    return deque(stream_facts(python, quick=quick, timeout=timeout), maxlen=1)[0]


def _guarded(probe: Callable[[], Fact[Any]]) -> Fact[Any]:
    try:
        return probe()
    except Exception as error:  # one probe's surprise must not cost the other findings
        return observed("failed", detail=f"{type(error).__name__}: {error}")
