"""A pytest plugin that decides which tests run here, and reports those that cannot."""

import os
from collections import Counter

import pytest

from tests.support.nats_server import binaries, dotted, require
from tests.support.tools import Missing, tool

MARKERS = [
    "slow: runs in `make test-slow`, and not in `make test`",
    "no_fork: starts each relay in a fresh interpreter, as a slow test does",
    "needs(*programs): is skipped, and named in the summary, unless those programs are installed",
    "min_nats(major, minor): is not collected for an older nats-server",
]


def each_nats_version():
    """Parameters for `nats_version`. All but the newest are slow; None stands for no server."""
    *older, newest = binaries() or [None]
    return [
        *(pytest.param(v, id=f"nats-{dotted(v)}", marks=pytest.mark.slow) for v in older),
        pytest.param(newest, id=f"nats-{dotted(newest)}" if newest else "nats"),
    ]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers():
    """Tests spend about half their time waiting, so each core has two workers."""
    return min(2 * (os.cpu_count() or 1), 12)


def _min_nats(item):
    return max((marker.args for marker in item.iter_markers("min_nats")), default=())


def _applies(item):
    """The case for the newest server always stays, so that no test vanishes without a word."""
    version = item.callspec.params.get("nats_version") if hasattr(item, "callspec") else None
    return version is None or version >= min(_min_nats(item), max(binaries()))


def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for program in marker.args:
            tool(program)
    if least := _min_nats(item):
        require(least)


def _skip_reasons(config):
    skipped = config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    return Counter(report.longrepr[2].rpartition(Missing.PREFIX)[2] for report in skipped)


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    if exitstatus == pytest.ExitCode.OK and config.option.no_skips and _skip_reasons(config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if reasons := _skip_reasons(config):
        counts = ", ".join(f"{reason} ({count})" for reason, count in sorted(reasons.items()))
        forbidden = config.option.no_skips
        advice = "--no-skips fails the run." if forbidden else "`make tools` installs programs."
        line = f"Skipped, for want of: {counts}. {advice}"
        terminalreporter.write_line(line, red=forbidden, yellow=not forbidden)
