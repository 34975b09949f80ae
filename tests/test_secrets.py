"""Secrets in the environment reach the job, and nothing that we store or show."""

import os
import subprocess
from pathlib import Path

import pytest
from supervised import python
from support import cli, cli_json
from trainwright.core.portable.secrets import secret_variables
from trainwright.core.schedulers import SCHEDULERS

# None has a shape that would give it away.
TOKEN, PASSWORD = "Zq81mmvbTT0a'x$y", "Wk4rrpeU77dd"
INDEX = f"https://taro:{PASSWORD}@mirror.invalid/simple"
SECRETS = {"HF_TOKEN": TOKEN, "PIP_INDEX_URL": INDEX, "HTTPS_PROXY": INDEX, "PYTHONPATH": f"/{TOKEN}"}


@pytest.fixture
def secret(monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


def leaks(text):
    return [one for one in (TOKEN[:12], PASSWORD) if one in text]


def stored(folder):
    """All but a stage's own output."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != "logs")
    return "".join(path.read_text(errors="replace") for path in files)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("HF_TOKEN_WRITE", "abcdefghijklmnop", True),
        ("AWS_SECRET_ACCESS_KEY", "abcdefghijklmnop", True),
        ("wandb_api_key", "abcdefghijklmnop", True),
        ("OPENAI_KEY", "sk-a1b2c3d4e5f6a7b8c9d0e1f2", True),
        ("https_proxy", "http://me:pw@proxy.invalid", True),
        ("DATA", "https://store.invalid/a?sig=abc", True),
        ("TOKENIZERS_PARALLELISM", "definitely-not-so", False),
        ("EOS_TOKEN", "<|endoftext|>", False),
        ("HF_TOKEN_PATH", "/home/me/.cache/token", False),
        ("CACHE_KEY", "my-feature-branch", False),
        ("DB_PASSWORD", "postgres", False),
    ],
)
def test_which_variables_are_secret(name, value, is_secret, monkeypatch):
    monkeypatch.setenv(name, value)
    assert (name in secret_variables()) is is_secret


@pytest.mark.slow
def test_a_failing_job_that_prints_them_and_takes_them_as_arguments(secret, venv):
    code = (
        "import os, sys; open('seen', 'w').write(sys.argv[1]); raise KeyError(sys.argv[1] + os.environ['HTTPS_PROXY'])"
    )
    done = cli("run", "--python", venv.python, "--", *python(code), f"--hub={TOKEN}")
    answer = cli_json("status", code=1)
    assert Path("seen").read_text() == f"--hub={TOKEN}"
    assert "--hub=****https://taro:****@" in answer["findings"][0]["title"]
    shown = [done, *(cli(command, answer["run"]) for command in ("explain", "watch", "report"))]
    assert not leaks(str(answer) + "".join(one.stdout + one.stderr for one in shown) + stored("state"))

    without = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    assert "needs HF_TOKEN" in cli_json("resume", answer["run"], env=without, code=2)["error"]


@pytest.mark.slow
def test_saved_facts(secret, venv):
    venv.add("torch", "import os; print(os.environ); raise ImportError(os.environ['HF_TOKEN'])")
    done = cli("doctor", "--python", venv.python, "--save", "facts.json")
    assert "ImportError: ****" in done.stdout
    assert not leaks(done.stdout + Path("facts.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("place", [[], ["--scheduler", "pbs"]])
def test_a_script_names_the_variable_and_the_command_gets_its_value(secret, place):
    command = [*python("import sys; open('seen', 'w').write(sys.argv[1])"), f"it's {TOKEN} b"]
    script = cli("run", "--dry-run", *place, "--", *command).stdout
    assert not leaks(script)
    Path("nodes").write_text("localhost\n")
    subprocess.run(["bash", "-c", script], env={**os.environ, "PBS_NODEFILE": os.path.abspath("nodes")}, check=True)
    assert Path("seen").read_text() == f"it's {TOKEN} b"


def test_a_setting_that_would_store_one_is_refused(secret):
    options = ["--dry-run", "--scheduler", "slurm", "--set", f"cluster.variables=MINE={INDEX}"]
    assert "would be stored" in cli_json("run", *options, "--", "true", code=2)["error"]


def test_pbs_is_told_the_names_of_those_that_the_job_needs(secret, tmp_path, monkeypatch):
    (tmp_path / "qsub").write_text('#!/bin/sh\necho "$@" >asked; echo 1.server')
    (tmp_path / "qsub").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "job.sh").write_text("run '{secret:PIP_INDEX_URL}'")
    SCHEDULERS["pbs"].submit(tmp_path / "job.sh", "name", "log", None)
    assert Path("asked").read_text() == "-N name -o log -v HF_TOKEN,PIP_INDEX_URL job.sh\n"
