"""List the targets, and say which of them this machine runs."""

import argparse
import json

from qcompile.cli.common import add_json
from qcompile.targets import builtin_targets, find_target, runs_here

EXAMPLE = "qcompile targets --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def execute(options: argparse.Namespace) -> None:
    targets = builtin_targets()
    host = find_target("host") if any(map(runs_here, targets)) else None
    if options.json:
        described = [
            {
                "name": target.name,
                "description": target.description,
                "triple": target.triple,
                "levels": [level.name for level in target.levels],
                "requires": target.requires,
                "runs_here": runs_here(target),
                "host": target == host,
            }
            for target in targets
        ]
        print(json.dumps(described, indent=2))
        return
    width = max(len(target.name) for target in targets)
    for target in targets:
        status = "host" if target == host else "runs here" if runs_here(target) else ""
        print(f"{target.name:{width}}  {status:9}  {target.description}")
