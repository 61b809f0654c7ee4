"""The `qcompile` command. Each subcommand has `EXAMPLE`, `add_arguments` and `execute`."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from qcompile.cli import bench, compile, inspect, quantize, race, run, targets, tune, verify
from qcompile.errors import CompileError, DeviceError, InputError, VerifyError, one_line
from qcompile.runtime import LoadError

COMMANDS = {
    "quantize": quantize,
    "inspect": inspect,
    "compile": compile,
    "run": run,
    "verify": verify,
    "bench": bench,
    "race": race,
    "tune": tune,
    "targets": targets,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qcompile: {one_line(message)}; see `{self.prog} --help`\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the command's status, or 1 after an error. A wrong command line exits with 2."""
    options = _parsed([*(sys.argv[1:] if arguments is None else arguments)])
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # run as a command, so it may change settings of the whole process
        # Most of what a command imports and builds stays alive, so collecting garbage is wasted.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)  # skips the collection at exit
        # TVM imports PyTorch if it can, and for 2.9 first spends minutes compiling an extension.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    logging.basicConfig(format="qcompile: %(message)s")
    try:
        return COMMANDS[options.command].execute(options) or 0
    except (CompileError, DeviceError, InputError, LoadError, VerifyError) as error:
        print(f"qcompile: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would fail again on flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parsed(words: list[str]) -> argparse.Namespace:
    """Files may come after options too, which argparse allows only without subcommands."""
    options, rest = _parser().parse_known_args(words)
    if not rest:
        return options
    words.remove(options.command)
    return options.parser.parse_intermixed_args(words, argparse.Namespace(command=options.command))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="qcompile",
        description="Compiles a quantized neural network into one small, fast shared library.",
        epilog=f"example: {compile.EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example: {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(parser=command)
        module.add_arguments(command)
    return parser
