"""Options and fixtures for every suite."""

import signal

import pytest

pytest.register_assert_rewrite("tests.support")

pytest_plugins = [
    "pytester",
    "tests.support.leaks",
    "tests.support.fixtures",
    "tests.support.matrix",
]


def pytest_configure():
    # A background job ignores Ctrl-C, and every child that a test interrupts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "unused, since pytest-timeout isn't installed")
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, instead of skipping, the tests that need a GPU where there is none",
    )
