"""A memory panel for each GPU, beside the CPU and RAM."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.timer import Timer
from textual.widgets import Static

from ...core.facts import Driver, Fact, Gpu, present
from ...core.resources import HostLoad, Sampler
from ..background import Job
from ..render import bar, marked, memory_figures, plain

_SAMPLE_SECONDS = 1.0
_SILENCE_SECONDS = 10.0
_PANEL_ROWS = 4


class _Panel(Static):
    DEFAULT_CSS = """
    _Panel { height: auto; padding: 0 1; border: round $panel-lighten-1; border-title-color: $text-muted; }
    _Panel.-line { border: none; height: 1; text-wrap: nowrap; }
    """


class Resources(VerticalScroll, can_focus=False):
    DEFAULT_CSS = """
    Resources { scrollbar-size-vertical: 1; }
    Resources #gpu-note { padding: 0 1; color: $text-muted; }
    """

    def __init__(self) -> None:
        super().__init__()
        self._sampler = Sampler()
        self._gpu_job, self._host_job = Job(self, self._note), Job(self, self._note)
        self._panels: list[_Panel] = []
        self._silence: Timer | None = None

    def compose(self) -> ComposeResult:
        host = _Panel("", id="host")
        host.border_title = "This machine"
        yield host
        yield Static(id="gpu-note")

    def start(self) -> None:
        self._gpu_job.repeat(self._sampler.gpus, self._show_gpus, _SAMPLE_SECONDS)
        self._host_job.repeat(lambda: self._sampler.host(_SAMPLE_SECONDS / 2), self._show_host, _SAMPLE_SECONDS / 2)
        self._expect_answer()

    def stop(self) -> None:
        self._gpu_job.abandon()
        self._host_job.abandon()
        if self._silence:
            self._silence.stop()

    def _expect_answer(self) -> None:
        """Old figures must not pass for new ones while the driver hangs."""
        if self._silence:
            self._silence.stop()
        self._silence = self.set_timer(
            _SILENCE_SECONDS, lambda: self._show_no_gpus("The NVIDIA driver is not answering.")
        )

    def _note(self, message: str) -> None:
        note = self.query_one("#gpu-note", Static)
        note.update(plain(message))
        note.display = bool(message)

    def _show_no_gpus(self, message: str) -> None:
        self._resize_panels(0)
        self._note(message)

    def _resize_panels(self, count: int) -> None:
        while len(self._panels) > count:
            self._panels.pop().remove()
        while len(self._panels) < count:
            self._panels.append(_Panel(classes="gpu"))
            self.mount(self._panels[-1], before="#host")

    def _show_gpus(self, fact: Fact[Driver]) -> None:
        self._expect_answer()
        driver = present(fact)
        if not (driver and driver.gpus):
            broken = fact.status == "failed"
            self._show_no_gpus(
                f"No GPU figures: {fact.detail}." if broken else "No NVIDIA GPU here, which is fine for a small model."
            )
            return
        self._note("")
        self._resize_panels(len(driver.gpus))
        # A line each, where the panels would not all fit.
        as_lines = len(driver.gpus) * _PANEL_ROWS > self.size.height
        for panel, gpu in zip(self._panels, driver.gpus, strict=True):
            panel.set_class(as_lines, "-line")
            panel.border_title = plain(f"GPU {gpu.index} {gpu.name or ''}")
            width = self.scrollable_content_region.width
            panel.update(_gpu_line(gpu, width - 2) if as_lines else _gpu_panel(gpu, width - 4))

    def _show_host(self, load: HostLoad) -> None:
        width = self.scrollable_content_region.width - 4
        memory = memory_figures(load.memory_used_bytes, load.memory_total_bytes)
        cores = f"{load.cpu_percent:.0f}% of {load.cpu_count}".rjust(len(memory))
        rows = [
            _gauge("CPU ", load.cpu_percent / 100, cores, width, warn=False),
            _gauge("RAM ", load.memory_used_bytes / load.memory_total_bytes, memory, width),
        ]
        self.query_one("#host", Static).update(Text("\n").join(rows))


def _gauge(label: str, fraction: float, figures: str, width: int, *, warn: bool = True) -> Text:
    colour = "red" if warn and fraction > 0.95 else "yellow" if warn and fraction > 0.85 else "green"
    return Text.assemble(label, bar(fraction, max(0, width - len(label) - len(figures) - 1), colour), " ", figures)


def _memory_gauge(label: str, gpu: Gpu, width: int) -> Text:
    if gpu.error:
        return Text.assemble(label, marked("error", gpu.error))
    figures = memory_figures(gpu.memory_used_bytes, gpu.memory_total_bytes)
    if gpu.memory_used_bytes is None or not gpu.memory_total_bytes:
        return Text(label + figures)
    widest = len(memory_figures(gpu.memory_total_bytes, gpu.memory_total_bytes))
    return _gauge(label, gpu.memory_used_bytes / gpu.memory_total_bytes, figures.rjust(widest), width)


def _gpu_line(gpu: Gpu, width: int) -> Text:
    return _memory_gauge(f"GPU {gpu.index:<3}", gpu, width)


def _gpu_panel(gpu: Gpu, width: int) -> Text:
    figures = (("{}% busy", gpu.utilization_percent), ("{}°C", gpu.temperature_celsius), ("{:.0f} W", gpu.power_watts))
    known = "  ".join(form.format(value) for form, value in figures if value is not None)
    return Text("\n").join([_memory_gauge("", gpu, width), Text(known)])
