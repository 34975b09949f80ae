"""prepare and tokenize at two sizes, tokenize beside bare SentencePiece, and training with and without supervision.

    .venv/bin/python tests/benchmarks/pipeline.py [MEGABYTES [ROUNDS]]

The larger corpus has MEGABYTES (default 300), and takes four times that in the temporary folder.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from trainwright.recipes.pipeline import plan_pipeline
from trainwright.recipes.project import create_project, open_project

ROOT = Path(__file__).resolve().parents[2]
PYTHON = str(Path(os.environ.get("TRAINWRIGHT_RIGS") or ROOT / ".rigs") / "train/bin/python")
PARAGRAPHS = ROOT.parent / "shared/data/jglue/jsquad-paragraphs.jsonl"
# The texts are in memory already, and the ids go nowhere.
BARE = """
import json, os, sentencepiece, sys, time
model = sentencepiece.SentencePieceProcessor(model_file=sys.argv[1] + "/tokenizer/tokenizer.model")
texts = [json.loads(line)["text"] for line in open(sys.argv[1] + "/prepare/documents.jsonl")]
started = time.monotonic()
for start in range(0, len(texts), 5000):
    model.encode(texts[start : start + 5000], num_threads=len(os.sched_getaffinity(0)))
print(time.monotonic() - started)
"""
# A child's peak starts at its parent's, so a small process stands between.
PEAK = "import os, sys; child = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]); _, code, usage = os.wait4(child, 0)"
PEAK += "; print(usage.ru_maxrss >> 10); sys.exit(bool(code))"


def write_corpus(path, megabytes):
    sentences = [one + "。" for line in PARAGRAPHS.open() for one in json.loads(line)["text"].split("。") if one]
    chance = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": "".join(chance.sample(sentences, 4))}, ensure_ascii=False).encode() + b"\n")


def run_stage(folder, name, *changes):
    """Its seconds, and the peak of its largest process in MiB."""
    shutil.rmtree(folder / "output" / name, ignore_errors=True)
    step = next(one for one in plan_pipeline(open_project(str(folder), changes), PYTHON).steps if one.name == name)
    started = time.monotonic()
    output = subprocess.run([sys.executable, "-c", PEAK, *step.argv], check=True, stdout=subprocess.PIPE).stdout
    return time.monotonic() - started, int(output.split()[-1])


def data_stages(folder, megabytes, rounds):
    folder.mkdir()
    write_corpus(folder / "corpus.jsonl", megabytes)
    changes = ["tokenizer.sample_megabytes=2", "tokenizer.vocab_size=16000"]
    create_project(str(folder), preset="mistral-300m", data=[str(folder / "corpus.jsonl")], changes=changes)
    for name in ("prepare", "tokenizer", "tokenize"):
        seconds, peak = run_stage(folder, name)
        print(
            f"{megabytes:5} MB  {name:10} {seconds:6.1f} s  {megabytes / seconds:5.1f} MB/s  {peak:4} MiB", flush=True
        )
    ratios = [
        float(subprocess.check_output([PYTHON, "-c", BARE, folder / "output"])) / run_stage(folder, "tokenize")[0]
        for _ in range(rounds)
    ]
    if ratios:
        print(f"tokenize's speed over bare SentencePiece's: {spread(ratios)}", flush=True)


def supervised(folder, changes):
    """The CPU seconds that the supervisor, its guard and its recorder take for each of training's."""
    settings = [word for change in changes for word in ("--set", change)]
    run = [sys.executable, "-m", "trainwright", "run", folder, "--python", PYTHON, "--force", "--detach", "--json"]
    shutil.rmtree(folder / "output/pretrain")
    answer = json.loads(subprocess.check_output([*run, *settings]))
    supervisor = psutil.Process(json.loads((Path(answer["folder"]) / "state.json").read_text())["pid"])
    while not (Path(answer["folder"]) / "logs/pretrain.metrics.jsonl").exists():
        time.sleep(0.5)
    family = [supervisor, *supervisor.children()]
    before = [sum(one.cpu_times()[:2]) for one in family]
    time.sleep(20)
    *ours, training = sorted(sum(one.cpu_times()[:2]) - start for one, start in zip(family, before, strict=True))
    while supervisor.is_running() and supervisor.status() != psutil.STATUS_ZOMBIE:
        time.sleep(1)
    return sum(ours) / training


def supervision(folder, rounds):
    changes = ("stages=pretrain", "pretrain.steps=800", "pretrain.checkpoint_every=9999")
    create_project(str(folder), changes=changes)
    for name in ("prepare", "tokenizer", "tokenize"):
        run_stage(folder, name)

    def speed():
        return json.loads((folder / "output/pretrain/train_results.json").read_text())["tokens_per_second"]

    ratios, shares = [], []
    for _ in range(rounds):
        run_stage(folder, "pretrain")
        bare = speed()
        shares.append(supervised(folder, changes))
        ratios.append(speed() / bare)
    print(f"supervised tokens/s over unsupervised: {spread(ratios)}")
    print(f"supervision's CPU time over training's: {spread(shares)}")


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def main(megabytes=300, rounds=3):
    with tempfile.TemporaryDirectory() as name:
        os.environ["TRAINWRIGHT_HOME"] = f"{name}/state"
        data_stages(Path(name, "small"), megabytes // 10, 0)
        data_stages(Path(name, "large"), megabytes, rounds)
        supervision(Path(name, "tiny"), rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
