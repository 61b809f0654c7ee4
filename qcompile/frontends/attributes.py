"""Reading a node's named attributes."""

from collections.abc import Collection, Mapping
from typing import Any

from qcompile.errors import CompileError

REQUIRED: Any = object()


class Attributed:
    attributes: Mapping[str, Any]

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        value = self.attributes.get(name, default)
        if value is REQUIRED:
            raise CompileError(f"the attribute {name} is missing")
        return value

    def choice(self, name: str, default: str, allowed: Collection[str]) -> Any:
        value = self.attribute(name, default)
        if value not in allowed:
            raise CompileError(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")
        return value
