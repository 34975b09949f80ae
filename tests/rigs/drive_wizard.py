"""Drive the wizard from a Python that has no pytest: `drive_wizard.py PYTHON STEP ...`.

A step is `press:KEY` or `see:WORDS`.
"""

import asyncio
import sys
import time

from trainwright.tui.app import Wizard


async def drive(python, *steps):
    app = Wizard(python=python)
    async with app.run_test(size=(100, 30)) as pilot:
        for action, _, text in (step.partition(":") for step in steps):
            deadline = time.monotonic() + 60
            while action == "see" and text not in (shown := on_screen(app)):
                assert time.monotonic() < deadline, f"never saw {text!r} in\n{shown}"
                await asyncio.sleep(0.05)
            if action == "press":
                await pilot.press(text)
    print("seen")


def on_screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


asyncio.run(drive(*sys.argv[1:]))
