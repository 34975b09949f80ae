"""Read and write the text of trainwright.toml. A mistake gets its line and a suggestion."""

import codecs
import difflib
import json
import re
import unicodedata
from typing import Any

import msgspec
from msgspec.inspect import Metadata, StructType, type_info

from ..core.errors import UserError
from ..core.storage import parse_toml
from .config import CONFIG_VERSION, DEFAULT_PRESET, PRESETS, Config


def render_config(config: Config) -> str:
    lines = ["# Start it with `trainwright run`. Paths are relative to this file, and outputs go beside it."]
    for name, value in msgspec.structs.asdict(config).items():
        if not isinstance(value, msgspec.Struct):
            lines.append(f"{name} = {_toml(value)}")
            continue
        lines += ["", f"[{name}]"]
        section = type_info(type(value))
        assert isinstance(section, StructType)
        for field in section.fields:
            schema = field.type.extra_json_schema if isinstance(field.type, Metadata) else None
            comment = f"  # {schema['description']}" if schema else ""
            lines.append(f"{field.name} = {_toml(getattr(value, field.name))}{comment}")
    return "\n".join(lines) + "\n"


def _toml(value: object) -> str:
    # JSON's strings, numbers and lists are TOML's too, but for a raw DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def parse_config(text: str, source: str) -> Config:
    text = text.replace("\r\n", "\n").replace("\r", "\n")

    def mistake(path: list[str], message: str) -> UserError:
        line = _line_of(text, path)
        return UserError(f"{source}{f', line {line}' if line else ''}: {message}")

    try:
        written = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None
    if not written:
        raise UserError(f"{source} holds no settings. `trainwright init` writes a config.")
    version, preset = written.get("version", CONFIG_VERSION), written.get("preset", DEFAULT_PRESET)
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise mistake(["version"], f"format {version} is from a newer trainwright. Upgrade to read it.")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise mistake(["preset"], f"there is no preset called {preset}.{_suggest(str(preset), PRESETS)}")
    settings = msgspec.to_builtins(PRESETS[preset])
    for name, value in written.items():
        if name not in settings:
            raise mistake([name], f"there is no setting or section called {name}.{_suggest(name, settings)}")
        if not (isinstance(value, dict) and isinstance(settings[name], dict)):
            settings[name] = value
            continue
        if unknown := next((key for key in value if key not in settings[name]), None):
            raise mistake(
                [name, unknown], f"[{name}] has no setting called {unknown}.{_suggest(unknown, settings[name])}"
            )
        settings[name].update(value)
    try:
        config = msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        path = re.sub(r"\[\d+\]|`", "", place).split(".")
        raise mistake(path, f"{'.'.join(path)}: {problem}.") from None
    if contradiction := _contradiction(config):
        raise mistake(*contradiction)
    return config


def _syntax_hint(text: str, error: str) -> str:
    place = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1].partition("#")[0] if place else ""
    if re.search(r'"[^"]*\\\w', line):
        return " Write a Windows path with / or in 'single quotes'."
    if lookalike := re.search("[\u00a0\u3000\u2018-\u201d\uff01-\uff5e]", line):
        return f" That line holds a {unicodedata.name(lookalike[0]).lower()}; type the plain character."
    return ""


def _contradiction(config: Config) -> tuple[list[str], str] | None:
    model = config.model
    # Rotary position embeddings need an even size for each head.
    if model.hidden_size % (2 * model.heads):
        return [
            "model",
            "hidden_size",
        ], f"hidden_size {model.hidden_size} must be a multiple of twice heads ({model.heads})."
    try:
        if config.data.encoding != "auto":
            b"".decode(codecs.lookup(config.data.encoding).name)
    except (LookupError, ValueError):
        return ["data", "encoding"], f"there is no encoding called {config.data.encoding}. Try auto, cp932 or cp1252."
    return None


def _suggest(word: str, known: dict[str, Any]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f" Did you mean {close[0]}?" if close else f" There are: {', '.join(known)}."


def _line_of(text: str, path: list[str]) -> int | None:
    section: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if heading := re.match(r"\s*\[\s*([\w.-]+)\s*\]", line):
            here = section = heading[1].split(".")
        elif key := re.match(r"\s*([\w.-]+)\s*=", line):
            here = section + key[1].split(".")
        else:
            continue
        if here[: len(path)] == path:
            return number
    return None
