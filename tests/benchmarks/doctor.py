"""The doctor beside cuda-doctor and a bare `import torch`, in an environment holding only CUDA torch."""

import statistics

from measuring import PROGRAM, RIGS, in_turns, measure, print_heading, print_row, ratios, spread
from terminal import Terminal

ROUNDS = 5
TARGET = RIGS / "cuda-torch/bin/python"
FINDING = "from a venv"  # in that of the interpreter


def first_finding(*arguments, enter_after=None):
    """Seconds until it is drawn: from the program's start, or from a press of Enter."""
    with Terminal([PROGRAM, *arguments, "--python", TARGET], (100, 30)) as terminal:
        if enter_after is None:
            return terminal.seconds_until(FINDING)
        terminal.seconds_until(enter_after)
        return terminal.seconds_to_answer("\r", FINDING)


def main(_folder):
    # cuda-doctor imports torch in its own process, so it runs under the target, from outside that environment.
    peers = str(next(RIGS.glob("peers/lib/*/site-packages")))
    doctor = (PROGRAM, "doctor", "--python", TARGET)
    cases = {
        ('`python -c "import torch"`', ""): lambda: measure(TARGET, "-c", "import torch").seconds,
        ("cuda-doctor 0.2.0", ""): lambda: measure(TARGET, "-m", "cuda_doctor", PYTHONPATH=peers).seconds,
        ("`trainwright doctor`", "ratio 1.0; at most 1.2"): lambda: measure(*doctor).seconds,
        ("`trainwright doctor --quick`", "ratio 0.3"): lambda: measure(*doctor, "--quick").seconds,
        ("First finding of `doctor` on a terminal", "1 s"): lambda: first_finding("doctor"),
        ("First finding in the wizard, from Enter on step 1", "1 s"): lambda: first_finding(enter_after="Another path"),
        ("The same from the start of `wizard --step diagnose`", "1 s"): lambda: first_finding(
            "wizard", "--step=diagnose"
        ),
    }
    in_turns(cases, 1)  # to fill the page cache
    times = in_turns(cases, ROUNDS)
    bare = next(iter(times.values()))
    print_heading("case", "seconds", "ratio to the import", "aim")
    for (name, aim), seconds in times.items():
        ratio = "" if seconds is bare else spread(ratios(seconds, bare))
        print_row(name, f"{statistics.median(seconds):.2f}", ratio, aim)
