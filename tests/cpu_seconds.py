"""A pytest plugin that prints the CPU seconds of each test file, with those of the processes that its tests start.

Wall time says little here, since tests run two at a time and most of their work is done by ranks.
"""

from collections import Counter
from contextlib import suppress

import psutil
import pytest

_BEGAN = pytest.StashKey[float]()
_PROPERTY = "cpu_seconds"
_COSTLIEST_TESTS = 20


def used_so_far():
    """Return the CPU seconds of this process and its descendants, living or not.

    A process that has ended counts among its parent's children. For a rank, that parent is the fork server.
    """
    total = 0.0
    this = psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def pytest_addoption(parser):
    parser.addoption("--cpu-seconds", action="store_true", help="print the CPU seconds of each test file")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if item.config.getoption("cpu_seconds"):
        item.stash[_BEGAN] = used_so_far()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Put the figure in the test's last report, which xdist sends to the process that prints."""
    if call.when == "teardown" and _BEGAN in item.stash:
        item.user_properties.append((_PROPERTY, used_so_far() - item.stash[_BEGAN]))
    return (yield)


def pytest_terminal_summary(terminalreporter):
    by_test = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            properties = dict(getattr(report, "user_properties", ()))
            if _PROPERTY in properties:
                by_test[report.nodeid] = properties[_PROPERTY]
    if not by_test:
        return

    by_file = Counter()
    cases = Counter()
    for test, seconds in by_test.items():
        file = test.partition("::")[0]
        by_file[file] += seconds
        cases[file] += 1
    terminalreporter.section(f"CPU seconds by test file: {by_test.total():.0f} in all")
    for file, seconds in by_file.most_common():
        terminalreporter.line(f"{seconds:7.1f}  {file} ({cases[file]})")
    terminalreporter.section("CPU seconds of the costliest tests", sep="-")
    for test, seconds in by_test.most_common(_COSTLIEST_TESTS):
        terminalreporter.line(f"{seconds:7.1f}  {test}")
