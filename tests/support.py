"""Helpers that tests of several packages use."""

import os
import socket

import pytest


def missing(reason):
    """Skip on a user's machine; fail in CI, which must have every service."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
