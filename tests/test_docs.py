"""The manual agrees with the code."""

import re

import check_table
from support import ROOT
from trainwright.tui.cli import trainwright


def test_the_table_of_checks_is_current():
    assert check_table.PAGE.read_text() == check_table.page(), "run tests/check_table.py"


def test_every_command_and_flag_is_in_the_reference():
    reference = (ROOT / "docs/commands.md").read_text()
    for name, command in trainwright.commands.items():
        usage = re.search(rf"^trainwright {name}\b.*(\n {{4,}}.*)*", reference, re.MULTILINE)[0]
        flags = {flag for option in command.params for flag in option.opts if flag.startswith("--")} - {"--json"}
        assert set(re.findall(r"--[a-z][a-z-]*", usage)) == flags, name


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
