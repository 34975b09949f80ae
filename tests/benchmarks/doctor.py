"""Time the doctor beside cuda-doctor and a bare `import torch`, in turns, in an environment holding only CUDA torch.

Usage: .venv/bin/python tests/benchmarks/doctor.py [ROUNDS]    (after .ci/run, which makes the cuda-torch rig)
"""

import os
import pty
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RIGS = Path(os.environ.get("TRAINWRIGHT_RIGS") or Path(__file__).resolve().parents[2] / ".rigs")
TARGET = str(RIGS / "cuda-torch/bin/python")
PROGRAM = str(Path(sys.executable).with_name("trainwright"))


def whole(argv, **variables):
    start = time.perf_counter()
    done = subprocess.run(argv, capture_output=True, env={**os.environ, **variables})
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - start


def read_until(terminal, words):
    drawn = b""
    while words not in drawn:
        assert select.select([terminal], [], [], 30)[0], drawn
        drawn += os.read(terminal, 1 << 16)


def until_first_finding(argv, enter_after=None):
    """In a real terminal, until the interpreter's finding is drawn: from the start, or from a press of Enter."""
    ours, theirs = pty.openpty()
    start = time.perf_counter()
    variables = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=variables) as child:
        if enter_after:
            read_until(ours, enter_after)
            start = time.perf_counter()
            os.write(ours, b"\r")
        read_until(ours, b"from a venv")
        took = time.perf_counter() - start
        time.sleep(4)  # so that its probes do not weigh on the next measurement
        child.kill()
    os.close(ours)
    os.close(theirs)
    return took


def main(rounds):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as peer:
        # It imports torch in its own process, so it must run under the target. It stays outside that environment.
        install = [TARGET, "-m", "pip", "install", "--quiet", "--target", peer, "cuda-doctor==0.2.0"]
        subprocess.run(install, check=True, capture_output=True)
        doctor = [PROGRAM, "doctor", "--python", TARGET]
        cases = {
            "import torch": lambda: whole([TARGET, "-c", "import torch"]),
            "cuda-doctor": lambda: whole([TARGET, "-m", "cuda_doctor"], PYTHONPATH=peer),
            "doctor": lambda: whole(doctor),
            "doctor --quick": lambda: whole([*doctor, "--quick"]),
            "first finding, doctor": lambda: until_first_finding(doctor),
            "wizard, from Enter": lambda: until_first_finding([PROGRAM, *doctor[2:]], enter_after=b"Another path"),
            "wizard, from its start": lambda: until_first_finding([PROGRAM, "wizard", "--step=diagnose", *doctor[2:]]),
        }
        times = [{name: case() for name, case in cases.items()} for _ in range(rounds + 1)][1:]  # one to warm up
    for name in cases:
        ratios = [one[name] / one["import torch"] for one in times]
        seconds = statistics.median(one[name] for one in times)
        print(f"{name:24}{seconds:6.2f} s {statistics.median(ratios):6.2f} x  ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 9)
