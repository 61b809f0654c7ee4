"""The names of a classifier's classes."""

import json
import re
from contextlib import suppress
from pathlib import Path

from qcompile.errors import InputError

_BACKGROUND = re.compile(r"[\W_]*(background|dummy)[\W_]*", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d+)[\s:,;]+(.+)")


def read_labels(path: Path) -> list[str]:
    """From lines of text, which may be numbered, or from JSON: a list, or names by number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: labels must be text in UTF-8") from None
    with suppress(json.JSONDecodeError):
        if isinstance(stored := json.loads(text), dict | list):
            return _from_json(stored, path)
    lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    if numbered.keys() == set(range(len(lines))):
        return [numbered[number] for number in range(len(lines))]
    return lines


def for_classes(labels: list[str], count: int) -> list[str] | None:
    """The labels of `count` classes. Many lists start with a background that the model lacks."""
    if len(labels) == count + 1 and _BACKGROUND.fullmatch(labels[0]):
        return labels[1:]
    return labels if len(labels) == count else None


def _from_json(stored: dict | list, path: Path) -> list[str]:
    if isinstance(stored, dict):
        try:
            by_number = stored.get("id2label", stored)  # as in a Hugging Face config.json
            stored = [by_number[str(number)] for number in range(len(by_number))]
        except (KeyError, TypeError):
            raise InputError(f'{path}: expected a list, or labels by "0", "1" and so on') from None
    return [" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in stored]
