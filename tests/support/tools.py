"""The programs that tests need beside nats-server. One that is missing fails the test."""

import os
import shutil

from tests.support.nats_server import ROOT

_UNPACKED = ROOT / ".tools" / "bin"
_OTHER_NAMES = {"chromium": ["chromium-browser", "google-chrome"]}


def tool(name):
    """The path of a program: on PATH, or where `install_tools.sh` has unpacked it."""
    search = os.pathsep.join([os.environ.get("PATH", ""), str(_UNPACKED)])
    for candidate in [name, *_OTHER_NAMES.get(name, [])]:
        if found := shutil.which(candidate, path=search):
            return found
    raise RuntimeError(f"{name} is not installed; run `sh tests/support/install_tools.sh`")
