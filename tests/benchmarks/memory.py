"""The plan's memory estimate beside the measured peak of real training, on the CPU.

Usage: .venv/bin/python tests/benchmarks/memory.py [WORD]     (only the cases whose settings hold WORD)

The peak is a rank's high-water mark of resident memory, less the mark before it made the model. malloc is told to give
every tensor its own mapping, so that this follows the live tensors, as a GPU's allocated memory does.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from trainwright.recipes.forecast.figures import work_out
from trainwright.recipes.forecast.machine import Machine
from trainwright.recipes.project import create_project, open_project

RIGS = Path(os.environ.get("TRAINWRIGHT_RIGS") or Path(__file__).resolve().parents[2] / ".rigs")
BASE = "tokenizer.vocab_size=16000 model.layers=8 model.hidden_size=768 model.heads=12 model.context=256 "
BASE += "pretrain.steps=3 data.validation=0 launch.device=cpu"
ONE, TWO = "pretrain.batch_size=8", "launch.processes=2 pretrain.batch_size=8 pretrain.micro_batch_size=2"
GPT2, BF16 = "model.architecture=gpt2", "launch.precision=bf16"
CASES = [
    ONE,
    f"{ONE} {GPT2}",
    f"{ONE} {BF16}",
    f"{ONE} {GPT2} {BF16} pretrain.micro_batch_size=4",
    f"{ONE} {BF16} launch.recompute=true pretrain.micro_batch_size=4",
    f"{ONE} {BF16} model.architecture=mistral model.kv_heads=4 model.layers=4 model.context=1024 "
    "pretrain.micro_batch_size=2",
    f"{ONE} {GPT2} {BF16} model.layers=12 tokenizer.vocab_size=50257 model.context=2048 pretrain.batch_size=2 "
    "pretrain.micro_batch_size=1",  # gpt3-125m
    f"pretrain.batch_size=1 {GPT2} model.context=64",
    f"{TWO} {BF16}",
    f"{TWO} {BF16} launch.zero=1",
    f"{TWO} {BF16} launch.zero=2",
    f"{TWO} {BF16} launch.zero=3",
    f"{TWO} {BF16} launch.zero=2 {GPT2} model.layers=24 model.context=128 launch.recompute=true",
    f"{TWO} {BF16} launch.zero=3 {GPT2} model.layers=24 model.context=128 launch.recompute=true",
    f"{TWO} launch.zero=2",
    f"{TWO} {BF16} launch.zero=2 launch.offload=optimizer",
    f"{TWO} {BF16} launch.zero=3 launch.offload=all",
]


def measure(folder: Path, changes: list[str]) -> int:
    run = [sys.executable, "-m", "trainwright", "run", folder, "--python", RIGS / "train", "--force"]
    settings = [word for change in changes for word in ("--set", change)]
    variables = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "TRAINWRIGHT_HOME": str(folder / "state")}
    done = subprocess.run([*run, *settings], env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:] + done.stdout)
    peak = json.loads((folder / "output/pretrain/train_results.json").read_text())["peak_memory_bytes"]
    subprocess.run(["rm", "-r", folder / "output/pretrain"], check=True)
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        create_project(name, changes=["stages=pretrain"])
        print("estimate   measured  ratio  settings")
        for case in (one for one in CASES if "".join(sys.argv[1:]) in one):
            changes = f"{BASE} {case}".split()
            memory = work_out(open_project(name, changes), Machine()).demands[0].memory
            estimate, peak = memory.on_device + memory.offloaded, measure(Path(name), changes)
            short = " ".join(word.partition(".")[2] for word in case.split())
            print(f"{estimate >> 20:4} MiB  {peak >> 20:5} MiB   {estimate / peak:.2f}  {short}", flush=True)


if __name__ == "__main__":
    main()
