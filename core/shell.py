"""Write commands for a person to paste into their own shell."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Literal

Shell = Literal["sh", "csh", "fish", "cmd", "powershell"]

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")


def users_shell() -> Shell:
    if sys.platform == "win32":
        # cmd sets PROMPT for the programs that it starts; PowerShell does not.
        return "cmd" if "PROMPT" in os.environ else "powershell"
    name = os.path.basename(os.environ.get("SHELL", ""))
    return "fish" if name == "fish" else "csh" if name in ("csh", "tcsh") else "sh"


def quote(word: str, shell: Shell = "sh") -> str:
    if shell not in ("cmd", "powershell"):
        return shlex.quote(word)
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return '"' + word.replace('"', '""') + '"' if shell == "cmd" else "'" + word.replace("'", "''") + "'"


def one_line_word(text: str) -> str:
    """For bash in a job script: sbatch refuses a carriage return, and a line could be taken for a directive."""
    if not re.search(r"[\x00-\x1f\x7f]", text):
        return shlex.quote(text)
    return "$'" + re.sub(r"[\x00-\x1f\x7f'\\]", lambda mark: f"\\x{ord(mark[0]):02x}", text) + "'"


def command_line(argv: Sequence[str], shell: Shell = "sh") -> str:
    line = " ".join(quote(word, shell) for word in argv)
    # PowerShell takes a quoted first word for a string, not a program.
    return f"& {line}" if shell == "powershell" and line.startswith("'") else line


def set_variable(name: str, value: str, shell: Shell = "sh") -> str:
    if shell == "cmd":
        return f'set "{name}={value}"'
    if shell == "powershell":
        return f"$env:{name} = '" + value.replace("'", "''") + "'"
    return {"sh": "export {}={}", "csh": "setenv {} {}", "fish": "set -gx {} {}"}[shell].format(name, quote(value))


def unset_variable(name: str, shell: Shell = "sh") -> str:
    return {
        "sh": "unset {}",
        "csh": "unsetenv {}",
        "fish": "set -e {}",
        "cmd": "set {}=",
        "powershell": "Remove-Item Env:{}",
    }[shell].format(name)
