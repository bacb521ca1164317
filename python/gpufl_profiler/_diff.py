"""The result of comparing two recordings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import _binary


class Diff:
    """What `gpufl diff` says. It prints as that command's text."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        self._text = _binary.run(*command, "--format=text").decode().rstrip()
        self.report: dict[str, Any] = json.loads(_binary.run(*command, "--format=json"))
        """The comparison's JSON."""

    @property
    def change(self) -> float | None:
        """The headline, where 0.2 means 20% more than before. None if there was nothing before."""
        change: float | None = self.report["change"]
        return change

    def __repr__(self) -> str:
        return self._text
