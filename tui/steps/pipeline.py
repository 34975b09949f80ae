"""Step 4: pick data and a preset, and launch."""

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Button, Input, Label, Select, Static

from ...core.control import start_run
from ...core.pythons import working_python
from ...core.runs import Run
from ...core.storage import absolute
from ...core.text import join_words
from ...recipes.config import CONFIG_NAME
from ...recipes.pipeline import STAGE_TITLES, plan_pipeline
from ...recipes.presets import DEFAULT_PRESET, PRESET_SUMMARIES
from ...recipes.project import create_project, open_project, suggested_folder
from ..background import Job
from ..render import marked, plain, short_path
from ..widgets.path_input import PathInput
from .base import Choices, Step


class PipelineStep(Step):
    DEFAULT_CSS = """
    PipelineStep { overflow-y: auto; scrollbar-size-vertical: 1; }
    PipelineStep #stage-list { color: $text-muted; }
    PipelineStep .buttons { margin: 1 0; }
    PipelineStep #pipeline-python-row { height: auto; }
    """

    def __init__(self, choices: Choices) -> None:
        super().__init__(choices, id="pipeline")
        self._job = Job(self, self._failed)

    def compose(self) -> ComposeResult:
        yield Static("What should the model learn from?", classes="heading")
        yield Static("Enter launches. A folder that has a trainwright.toml is run as it is.", classes="hint")
        with Horizontal(classes="field"):
            yield Label("Data")
            yield PathInput(id="data", placeholder="a text or JSONL file; leave empty for the built-in sample")
        with Horizontal(classes="field"):
            yield Label("Preset")
            presets = [(f"{name}: {summary}", name) for name, summary in PRESET_SUMMARIES.items()]
            yield Select(presets, value=DEFAULT_PRESET, allow_blank=False, compact=True, id="preset")
        with Horizontal(classes="field"):
            yield Label("Folder")
            yield PathInput(id="folder", placeholder="for the config, the checkpoints and the model")
        with Horizontal(classes="field", id="pipeline-python-row"):
            yield Label("Python")
            yield Static(id="pipeline-python", classes="value")
        with Horizontal(classes="buttons"):
            yield Button("Launch", variant="primary", compact=True, id="launch")
        yield Static(classes="problem")
        yield Static("\n".join(f"{name:13}{title}" for name, title in STAGE_TITLES.items()), id="stage-list")

    def enter(self) -> None:
        choices, folder = self.choices, self.query_one("#folder", PathInput)
        folder.value = folder.value or short_path(suggested_folder(DEFAULT_PRESET))
        lines = [plain(short_path(choices.new_venv or choices.python or ""))]
        if choices.new_venv:
            lines.append(marked("warning", "It has yet to be made, in step 3."))
        elif missing := choices.missing.get(choices.python or ""):
            lines.append(marked("warning", f"Step 3 installs its missing {join_words(missing)}."))
        self.query_one("#pipeline-python", Static).update(Text("\n").join(lines))
        self.query_one("#data").focus()

    @on(Input.Submitted)
    @on(Button.Pressed)
    def _launch(self) -> None:
        button = self.query_one(Button)
        if button.disabled:
            return
        data, folder = self.query_one("#data", PathInput).path, self.query_one("#folder", PathInput).path
        preset, python = str(self.query_one(Select).value), self.choices.python
        if self.choices.new_venv:
            self.show_problem("The new environment has yet to be made. Ctrl+P goes back to step 3, which makes it.")
        elif not folder:
            self.show_problem("Name a folder for the config, the checkpoints and the model.")
        else:
            self.show_problem()
            button.disabled = True
            self._job.once(lambda: _start(folder, preset, data, python), self._launched)

    def _failed(self, message: str) -> None:
        self.query_one(Button).disabled = False
        self.show_problem(message)
        self.query_one("#data").focus()

    def _launched(self, run: Run) -> None:
        self.query_one(Button).disabled = False
        self.query_one("#folder", PathInput).value = ""  # so that the next launch gets a folder of its own
        self.choices.watching = run
        self.go_to("monitor")


def _start(folder: str, preset: str, data: str, python: str | None) -> Run:
    executable = working_python(python)
    if not data and (absolute(folder) / CONFIG_NAME).exists():
        project = open_project(folder)
    else:
        project = create_project(folder, preset=preset, data=[data] if data else [])
    return start_run(plan_pipeline(project, executable))
