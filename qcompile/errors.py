"""The errors that are the user's to fix. Anything else that escapes the compiler is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class CompileError(Exception):
    """A model or an option that cannot be compiled. The message names the cause."""


class DeviceError(Exception):
    """A device that cannot be reached, or that stopped answering. It may be asked to load again."""


class VerifyError(Exception):
    """A library could not be checked, which says nothing of whether it is right."""


class InputError(Exception):
    """Samples or labels that cannot be read or do not fit the model. The message names the file."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Starts the message of a CompileError with `place`, such as a file or a node."""
    try:
        yield
    except CompileError as error:
        error.args = (one_line(f"{place}: {str(error).removeprefix(f'{place}: ')}"),)
        raise
    except MemoryError as error:
        raise CompileError(f"{place}: there is not enough memory to compile it") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(message: str) -> str:
    """Names and paths may hold line breaks and terminal codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
