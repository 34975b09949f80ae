"""What the monitor costs, in a pseudo-terminal, beside nvitop over the same simulated driver with 8 GPUs.

    .venv/bin/python tests/benchmarks/monitor.py [--nvitop PROGRAM] [rest] [huge] [flood] [million]

It needs Linux, gcc, and 1 GiB in the temporary folder. Install nvitop in an environment of its own.
"""

import argparse
import contextlib
import fcntl
import math
import multiprocessing
import os
import random
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

import psutil

WATCH = [sys.executable, "-m", "trainwright", "watch"]
SIZES = ((120, 36), (200, 60))


def megatron(step):
    loss = 2 + 8 / math.sqrt(1 + step / 100) + random.gauss(0, 0.03)
    return (
        f" iteration {step:8}/ 9000000 | consumed samples: {step * 256:12} | consumed tokens: {step << 19:12} | "
        f"elapsed time per iteration (ms): {random.gauss(1000, 9):.1f} | learning rate: {300 / (1e6 + step):.3E} | "
        f"global batch size:   256 | lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: {random.random():.3f} | "
        "number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


class Terminal:
    """A program on a pseudo-terminal, whose output is always drained."""

    def __init__(self, argv, size):
        self._own_end, its_end = os.openpty()
        fcntl.ioctl(its_end, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        self.started = time.perf_counter()
        self._child = subprocess.Popen(argv, stdin=its_end, stdout=its_end, stderr=its_end, start_new_session=True)
        os.close(its_end)
        self.process = psutil.Process(self._child.pid)
        self._output, self._arrived = b"", threading.Condition()
        threading.Thread(target=self._drain, daemon=True).start()

    def _drain(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._own_end, 1 << 16):
                with self._arrived:
                    self._output = self._output[-(1 << 18) :] + data
                    self._arrived.notify_all()

    def wait_for(self, words, seconds=300):
        with self._arrived:
            assert self._arrived.wait_for(lambda: words.encode() in self._output, seconds), self._output[-2000:]
        return time.perf_counter()

    def seconds_to_answer(self, key, words):
        with self._arrived:
            self._output = b""
        pressed = time.perf_counter()
        os.write(self._own_end, key.encode())
        return self.wait_for(words) - pressed

    def wait_until_idle(self):
        while self.process.cpu_percent(interval=2) > 10:
            pass
        return time.perf_counter() - 2

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def megabytes(self, which="VmRSS"):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split(f"{which}:")[1].split()[0]) / 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._own_end)


@contextlib.contextmanager
def training(path, steps_a_second, earlier=5000):
    """A process that writes the log."""

    def write():
        with path.open("w") as log:
            began, step = time.monotonic(), 0
            while True:
                due = earlier + int((time.monotonic() - began) * steps_a_second)
                log.writelines(map(megatron, range(step + 1, due + 1)))
                log.flush()
                step = due
                time.sleep(0.05)

    (writer := multiprocessing.get_context("fork").Process(target=write)).start()
    try:
        yield
    finally:
        writer.kill()
        writer.join()


def rest(folder, nvitop):
    """All at once, for a minute."""
    still, moving = folder / "still.log", folder / "moving.log"
    for size in SIZES:
        with contextlib.ExitStack() as stack:
            stack.enter_context(training(still, 0))
            stack.enter_context(training(moving, 1))
            commands = {
                **({"nvitop": [nvitop]} if nvitop else {}),
                "no run": WATCH,
                "a log at rest": [*WATCH, still],
                "a step a second": [*WATCH, moving],
            }
            terminals = {name: stack.enter_context(Terminal(argv, size)) for name, argv in commands.items()}
            time.sleep(15)
            before = {name: terminal.cpu_seconds() for name, terminal in terminals.items()}
            time.sleep(60)
            shares = {name: (terminal.cpu_seconds() - before[name]) / 0.6 for name, terminal in terminals.items()}
            for name, share in shares.items():
                ratio = f", {share / shares['nvitop']:.1f} times nvitop's" if nvitop else ""
                print(f"{size}, {name}: {share:.1f}% of a core{ratio}, {terminals[name].megabytes('VmHWM'):.0f} MB")


def huge(folder, _):
    path, step, times = folder / "huge.log", 0, []
    with path.open("w") as log:
        while log.tell() < 1 << 30:
            log.writelines(map(megatron, range(step + 1, (step := step + 9973) + 1)))
    for _ in range(5):
        with Terminal([*WATCH, path], SIZES[0]) as terminal:
            times.append(terminal.wait_for(f"{step:,}") - terminal.started)
    print(f"1 GiB, {step:,} steps: the last is on screen after {statistics.median(times):.2f} s (median of 5)")
    with Terminal([*WATCH, path], SIZES[0]) as terminal:
        terminal.wait_for("reading history")
        report_keys("while the history is read", terminal)
        filled = terminal.wait_until_idle() - terminal.started
        print(f"The history is in after {filled:.0f} s, with a peak of {terminal.megabytes('VmHWM'):.0f} MB")
    path.unlink()


def report_keys(when, terminal):
    """`p` lays the whole screen out anew, and so is the dearest key."""
    times = []
    for words in ("log scale", "first cause") * 30:
        time.sleep(random.uniform(0.2, 0.5))
        times.append(1000 * terminal.seconds_to_answer("p", words))
    times.sort()
    print(f"A key {when}: median {times[30]:.0f} ms, 95th centile {times[56]:.0f} ms, slowest {times[-1]:.0f} ms")


def flood(folder, _):
    for rate in (0, 10_000):
        with training(folder / "flood.log", rate), Terminal([*WATCH, folder / "flood.log"], SIZES[0]) as terminal:
            time.sleep(5)
            report_keys(f"under {rate:,} lines a second", terminal)


def million(folder, _):
    path, sizes = folder / "million.log", {}
    with path.open("w") as log, Terminal([*WATCH, path], SIZES[0]) as terminal:
        for end in range(5000, 1_000_001, 5000):
            log.writelines(map(megatron, range(end - 4999, end + 1)))
            log.flush()
            time.sleep(0.5)
            if end in (100_000, 500_000, 1_000_000):
                terminal.wait_for(f"{end:,}")
                sizes[end] = terminal.megabytes()
    print("Memory:", ", ".join(f"{size:.0f} MB at step {step:,}" for step, size in sizes.items()))


def main():
    cases = {case.__name__: case for case in (rest, huge, flood, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvitop", default=shutil.which("nvitop"))
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        driver = Path(__file__).parent.parent / "rigs/nvml.c"
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder}/libnvidia-ml.so.1", driver], check=True)
        os.environ.update(
            LD_LIBRARY_PATH=folder, TRAINWRIGHT_HOME=folder, FAKE_GPUS="8", FAKE_FULL="1", FAKE_MOVING="1"
        )
        os.environ.update({f"FAKE_PID{index}": str(os.getpid()) for index in range(8)})
        os.environ.update(TERM="xterm-256color", COLORTERM="truecolor", LANG="C.UTF-8")
        for name in arguments.cases or cases:
            cases[name](Path(folder), arguments.nvitop)


if __name__ == "__main__":
    main()
