"""List the targets, and say which of them this machine runs."""

import argparse
import json
from dataclasses import asdict

import qcompile
from qcompile.cli.common import add_json

EXAMPLE = "qcompile targets --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def execute(options: argparse.Namespace) -> None:
    targets = qcompile.list_targets()
    if options.json:
        print(json.dumps([asdict(target) for target in targets], indent=2))
        return
    width = max(len(target.name) for target in targets)
    for target in targets:
        status = "host" if target.host else "runs here" if target.runs_here else ""
        print(f"{target.name:{width}}  {status:9}  {target.description}")
