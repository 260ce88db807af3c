"""The programs that tests need beside Python."""

import os
import shutil
from pathlib import Path
from unittest import SkipTest

ROOT = Path(__file__).resolve().parents[2]

_UNPACKED = ROOT / ".tools" / "bin"
_OTHER_NAMES = {"chromium": ["chromium-browser", "google-chrome"]}


class Missing(SkipTest):
    """pytest skips a test that raises this, and `selection.py` names the program at the end."""

    PREFIX = "needs "

    def __init__(self, program):
        super().__init__(self.PREFIX + program)


def tool(name):
    """The path of a program: on PATH, or where `install_tools.sh` has unpacked it."""
    search = os.pathsep.join([os.environ.get("PATH", ""), str(_UNPACKED)])
    for candidate in [name, *_OTHER_NAMES.get(name, [])]:
        if found := shutil.which(candidate, path=search):
            return found
    raise Missing(name)
