"""The errors that are the user's to fix. Anything else that escapes the compiler is a bug."""


class CompileError(Exception):
    """A model or an option that cannot be compiled. The message names the cause."""


class InputError(Exception):
    """Samples or labels that cannot be read or do not fit the model. The message names the file."""
