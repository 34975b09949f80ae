"""Describe this interpreter and what is installed in it, importing none of it.

Usage: describe_python.py RESULT_FILE MODULE...
"""

from __future__ import annotations

import os
import sys

# The user's own `python` would look in the working folder first. Our imports must come from the standard library.
USERS_PATH = sys.path[:] if getattr(sys.flags, "safe_path", False) else [os.getcwd(), *sys.path[1:]]
if __name__ == "__main__":
    STANDARD_LIBRARY = os.path.dirname(os.__file__)
    sys.path[:] = sorted(USERS_PATH, key=lambda entry: not entry.startswith((STANDARD_LIBRARY, sys.base_exec_prefix)))

import importlib.util  # noqa: E402
import re  # noqa: E402
import sysconfig  # noqa: E402

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read_text(path: str, limit: int) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(limit)
    except OSError:
        return ""


def installed_packages() -> dict[str, dict[str, str]]:
    # Not importlib.metadata: it parses every README, and one damaged entry stops it.
    packages: dict[str, dict[str, str]] = {}
    for folder in USERS_PATH:
        try:
            entries = sorted(os.listdir(folder))
        except OSError:
            continue
        for entry in entries:
            if not entry.endswith((".dist-info", ".egg-info")) or entry.startswith("~"):
                continue
            path = os.path.join(folder, entry)
            candidates = (os.path.join(path, "METADATA"), os.path.join(path, "PKG-INFO"), path)
            header = next(filter(None, (read_text(candidate, 4096) for candidate in candidates)), "")
            fields = dict(reversed(re.findall(r"^(Name|Version|Summary): *(.*)", header, re.MULTILINE)))
            if "Name" in fields and "Version" in fields:
                package = {"version": fields["Version"], "location": folder, "summary": fields.get("Summary", "")}
                packages.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), package)
    return packages


def locate(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    # A folder with no __init__.py has no origin.
    return spec.origin or next(iter(spec.submodule_search_locations or []), None)


def torch_build(origin: str | None) -> dict[str, str] | None:
    source = read_text(os.path.join(os.path.dirname(origin), "version.py"), 8192) if origin else ""
    fields = dict(
        re.findall(r"^(?:__)?(version|cuda|hip)(?:__)?(?::[^=\n]+)? *= *['\"]([^'\"]+)", source, re.MULTILINE)
    )
    return fields if "version" in fields else None


def kind() -> str:
    if sys.prefix != sys.base_prefix or hasattr(sys, "real_prefix"):
        return "venv"
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        return "conda"
    versions = os.path.dirname(sys.prefix)
    return "pyenv" if os.path.basename(versions) == "versions" and "pyenv" in versions else "system"


def describe(modules: list[str]) -> dict[str, Any]:
    paths = sysconfig.get_paths()
    site = paths["purelib"]
    description: dict[str, Any] = {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "prefix": sys.prefix,
        "kind": kind(),
        "externally_managed": kind() != "venv" and os.path.exists(os.path.join(paths["stdlib"], "EXTERNALLY-MANAGED")),
        "writable": os.access(site if os.path.exists(site) else sys.prefix, os.W_OK),
        "has_ensurepip": locate("ensurepip") is not None,
        "packages": installed_packages(),
    }
    sys.path[:] = USERS_PATH
    found = {module: locate(module) for module in modules}
    description["modules"] = {module: origin for module, origin in found.items() if origin}
    description["torch"] = torch_build(found.get("torch"))
    return description


if __name__ == "__main__":
    with open(sys.argv[1], "w") as result:
        result.write(ascii(describe(sys.argv[2:])))
