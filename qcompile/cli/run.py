"""Run a library on the arrays of a .npz file."""

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qcompile.cli.common import CommandError, add_library, blaming
from qcompile.devices import open_device
from qcompile.files import replacing

EXAMPLE = "qcompile run model.so inputs.npz -o outputs.npz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library(parser)
    parser.add_argument("inputs", type=Path, metavar="INPUTS.npz", help="arrays by input name")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUTPUTS.npz",
        help="where to write the arrays, by output name",
    )


def execute(options: argparse.Namespace) -> None:
    inputs = _read(options.inputs)
    with open_device(options.device) as device:
        model = device.load(options.library, options.threads)
        with blaming(options.inputs):
            outputs = model.run(inputs)
    _write(options.output, outputs)


# Not `np.load` and `np.savez`, to which names such as "file" and "x.npy" mean something else.


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror or error}") from None
    except Exception:  # a damaged archive fails in the ways of zip, zlib and NumPy's parser
        raise CommandError(f"{path}: not a .npz file of numeric arrays") from None


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        with replacing(path) as (file,), zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
