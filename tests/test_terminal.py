"""The monitor in a real terminal, with the real pynvml over a simulated driver."""

import shlex
import shutil
import subprocess

import pytest
from support import PROGRAM, need, wait_until


@pytest.fixture
def terminal(tmp_path_factory):
    need(shutil.which("tmux"), "tmux")
    socket = tmp_path_factory.mktemp("tmux") / "s"

    def tmux(*arguments):
        return subprocess.run(
            ["tmux", "-u", "-f", "/dev/null", "-S", socket, *arguments], capture_output=True, text=True
        ).stdout

    def watch(width, height):
        command = f"unset COLUMNS LINES; {shlex.join(PROGRAM)} watch; echo exit $?; sleep 60"
        tmux("new-session", "-d", "-x", str(width), "-y", str(height), command)
        return tmux, lambda *words: wait_until(lambda: all(one in tmux("capture-pane", "-p") for one in words))

    yield watch
    tmux("kill-server")


@pytest.mark.parametrize(("size", "count"), [((80, 24), 2), ((80, 24), 8), ((200, 60), 8)])
def test_each_gpu_has_its_memory_on_screen(terminal, fake_driver, size, count):
    fake_driver(gpus=count, lost=0)
    _, see = terminal(*size)
    assert see("GPU is lost", *(f" {index + 1}.0/80.0 GiB" for index in range(1, count)))


@pytest.mark.slow
def test_a_hung_driver_freezes_neither_the_screen_nor_ctrl_c(terminal, fake_driver):
    fake_driver(hang=1)
    tmux, see = terminal(80, 24)
    see("RAM")
    tmux("send-keys", "C-c")
    assert see("exit 0")


@pytest.mark.slow
def test_a_job_on_a_gpu_is_found_with_no_argument_and_fast_typing_stays_in_the_search(terminal, fake_driver):
    with open("job.log", "w") as log:
        job = subprocess.Popen(["sh", "-c", "echo step 7/9 loss 2; exec env RANK=3 sleep 60"], stdout=log)
    try:
        fake_driver(gpus=1, pid0=job.pid)
        tmux, see = terminal(120, 36)
        see("step 7/9", "▶ rank 3")
        tmux("send-keys", "/step", "Enter")
        assert see("step: 1 of 1")
    finally:
        job.kill()
        job.wait()
