"""A project is a folder with a trainwright.toml. Its outputs go beside that file."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ..core.encoding import detect_encoding
from ..core.errors import UserError
from ..core.storage import absolute, require_writable, unused_path
from .config import CONFIG_NAME, DEFAULT_PRESET, Config, find_preset
from .config_file import parse_config, render_config
from .stages.corpus import check_corpus

CONFIG_LIMIT_BYTES = 1 << 20


class Project(Struct, kw_only=True, frozen=True):
    config_path: Path
    config: Config

    @property
    def output(self) -> Path:
        return self.config_path.parent / "output"

    @property
    def data_files(self) -> list[str]:
        return [str(absolute(self.config_path.parent / os.path.expanduser(name))) for name in self.config.data.files]

    def check_data(self) -> None:
        for path in self.data_files:
            check_corpus(path, self.config.data.text_field, self.config.data.encoding)


def suggested_folder(preset: str) -> Path:
    return unused_path(Path.home() / "trainwright-projects" / preset)


def create_project(
    folder: str,
    *,
    preset: str = DEFAULT_PRESET,
    data: list[str] | None = None,
    text_field: str = "text",
    encoding: str = "auto",
) -> Project:
    """Check the data, then write the config. One that is there is never overwritten."""
    config = find_preset(preset)
    path = absolute(folder) / CONFIG_NAME
    files = [absolute(name) for name in data or []]
    # Data inside the project stays relative, so that the folder can be moved.
    names = [str(file.relative_to(path.parent) if file.is_relative_to(path.parent) else file) for file in files]
    config = replace(config, data=replace(config.data, files=names, text_field=text_field, encoding=encoding))
    text = render_config(config)
    project = Project(config_path=path, config=parse_config(text, CONFIG_NAME))
    project.check_data()
    if os.path.lexists(path):
        raise UserError(f"{path} already exists, and is left as it is. Edit it, or choose another folder.")
    try:
        content = text.encode()
    except UnicodeEncodeError:
        raise UserError("The name of a data file is not valid UTF-8, which TOML cannot hold. Rename it.") from None
    require_writable(path.parent, "the project")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
    return project


def open_project(name: str | None = None) -> Project:
    """Read a config, or the one in a folder, and check its data."""
    path = absolute(name or CONFIG_NAME)
    if os.path.isdir(path):
        path /= CONFIG_NAME
    try:
        with path.open("rb") as file:
            content = file.read(CONFIG_LIMIT_BYTES + 1)
    except FileNotFoundError:
        raise UserError(f"There is no config at {path}. `trainwright init DIR` writes one.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > CONFIG_LIMIT_BYTES:
        raise UserError(f"{path} is not a config: it is over the limit of {CONFIG_LIMIT_BYTES >> 20} MiB.")
    try:
        text = content.decode(detect_encoding(content) or "utf-8")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not text in an encoding that trainwright can tell. Save it as UTF-8.") from None
    project = Project(config_path=path, config=parse_config(text, str(path)))
    project.check_data()
    return project
