"""Data files and the config."""

import gzip
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import as_ordinary_user, cli_json
from trainwright.core.errors import UserError
from trainwright.recipes.config import PRESETS, Generate
from trainwright.recipes.config_file import parse_config, render_config
from trainwright.recipes.project import create_project, open_project
from trainwright.recipes.stages.corpus import CorpusFile

DOCUMENTS = ["きょうは雨がふっています。", "Tomorrow it will not.", "猫が「にゃあ」と鳴いた。"]
TEXT = "\n".join(DOCUMENTS) + "\n"
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
SAVED_AS = {
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp932", "euc_jp")
    },
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.strip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "capital key, commas": lambda text: text.replace('"text"', '"Text"').replace("}", "},").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("clean", [TEXT, JSONL], ids=["text", "jsonl"])
def test_data_as_people_save_it(tmp_path, clean, form):
    (tmp_path / "data").write_bytes(SAVED_AS[form](clean))
    assert list(CorpusFile("data")) == DOCUMENTS


def test_bad_lines_are_counted_not_fatal(tmp_path):
    (tmp_path / "data.jsonl").write_bytes(JSONL.encode() + b'{"text": "cut\n{"text": null}\n{"text": "\xff"}\n')
    corpus = CorpusFile("data.jsonl")
    assert (list(corpus), corpus.bad_lines, corpus.first_problem) == (DOCUMENTS, 3, "Line 4: it is not valid JSON")


REFUSED = {
    "is empty": b" \n\n",
    "is binary": random.Random(0).randbytes(5000),
    "only body": b'{"body": "hello"}\n',
    "one JSON value": b'[{"text": "hello"}]',
    "--encoding": "un caf\xe9 cr\xe8me".encode("cp1252"),
    "Cannot read": gzip.compress(TEXT.encode())[:30],
}


@pytest.mark.parametrize("words", REFUSED)
def test_unusable_data_is_refused_before_anything_is_written(tmp_path, words):
    (tmp_path / "data").write_bytes(REFUSED[words])
    assert words in cli_json("init", "project", "--data", "data", code=2)["error"]
    assert not (tmp_path / "project").exists()


def test_data_that_went_missing_is_refused_at_run(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    create_project("project", data=["a.txt"])
    (tmp_path / "a.txt").unlink()
    assert "does not exist" in cli_json("run", "project", code=2)["error"]


def test_init_takes_several_files_and_never_overwrites(tmp_path):
    for name in ("a.txt", "b c.txt"):
        (tmp_path / name).write_text(TEXT)
    cli_json("init", ".", "--data", "a.txt", "b c.txt", code=0)
    assert "already exists" in cli_json("init", ".", code=2)["error"]
    assert open_project().config.data.files == ["a.txt", "b c.txt"]


def test_a_read_only_folder(tmp_path):
    create_project("project")
    (tmp_path / "project").chmod(0o555)
    for arguments in (("init", "project/inner"), ("run", "project")):
        assert "is not writable" in cli_json(*arguments, code=2, prefix=as_ordinary_user())["error"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[pretrain]\n\nstep = 3", "line 3: [pretrain] has no setting called step. Did you mean steps?"),
        ("[modle]\nlayers = 1", "line 1: there is no setting or section called modle. Did you mean model?"),
        ("[pretrain]\nsteps = 0", "line 2: pretrain.steps: Expected `int` >= 1"),
        ("[model]\nhidden_size = 100", "line 2: hidden_size 100 must be a multiple"),
        ("version = 2", "newer trainwright"),
        ('[data]\nfiles = ["C:\\Users\\a.txt"]', "Windows path"),
        ("[model]\nlayers\u3000= 1", "ideographic space"),
        ('[data]\nencoding = "klingon"', "no encoding called klingon"),
    ],
)
def test_a_mistake_in_the_config_is_named(text, words):
    with pytest.raises(UserError) as refusal:
        parse_config(text, "trainwright.toml")
    assert words in str(refusal.value)


@pytest.mark.parametrize("form", ["utf-8-sig", "utf-16", "cp932", "crlf"])
def test_a_config_as_people_save_it(tmp_path, form):
    config = replace(PRESETS["tiny"], generate=Generate(prompts=["むかしむかし"]))
    (tmp_path / "trainwright.toml").write_bytes(SAVED_AS[form](render_config(config)))
    assert open_project().config == config


@given(st.lists(st.text(), max_size=3))
def test_any_text_survives_the_config(prompts):
    config = replace(PRESETS["tiny"], generate=Generate(prompts=prompts))
    assert parse_config(render_config(config), "config") == config
