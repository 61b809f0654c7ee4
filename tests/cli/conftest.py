import pytest

from qcompile.cli import main
from tests.library.conftest import library, wide_library

__all__ = ["library", "wide_library"]


@pytest.fixture
def succeeds(capsys):
    """Runs a command line, and returns what it printed."""

    def call(*words):
        status = main([str(word) for word in words])
        output = capsys.readouterr()
        assert (status, output.err) == (0, "")
        return output.out

    return call


@pytest.fixture
def fails(capsys):
    """Runs a command line, and returns its one line of error."""

    def call(*words, status=1):
        try:
            actual = main([str(word) for word in words])
        except SystemExit as exit:
            actual = exit.code
        output = capsys.readouterr()
        assert (actual, output.out) == (status, "")
        (line,) = output.err.splitlines()
        assert line.startswith("qcompile: ")
        return line

    return call
