"""The wheel, and the repository itself, each installed alone and used from outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.nats_server import ROOT, binaries, newest
from tests.support.tools import tool

pytestmark = pytest.mark.slow


def wheel(folder):
    """Built from the sdist, so a file that either one lacks is missed."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    [built] = folder.glob("*.whl")
    return built


def repository(_folder):
    commit = subprocess.check_output([tool("git"), "rev-parse", "HEAD"], cwd=ROOT, text=True)
    return f"git+{ROOT.as_uri()}@{commit.strip()}"


@pytest.mark.parametrize("package", [wheel, repository])
def test_the_installed_package_does_the_main_job(package, tmp_path):
    env = {**os.environ, "NATS_SERVER": binaries()[newest()]}
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*pip, "-c", ROOT / ".constraints.txt", package(tmp_path)], check=True)
    subprocess.run([python, "-I", ROOT / "tests/installed.py"], cwd=tmp_path, env=env, check=True)
