"""Reads a recording, by asking the binary."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _binary, _notebook
from ._diff import Diff

if TYPE_CHECKING:
    import pyarrow
    from typing_extensions import Unpack

Frames = Literal["default", "python", "native", "all"]


class Filters(TypedDict, total=False):
    """The filters of `gpufl report`, as keyword arguments."""

    since: str
    until: str
    pid: int | Sequence[int]
    kernel: str
    range: str
    match: Mapping[str, object] | str | Sequence[str]


class Recording:
    """A recording or an agent's store. Several folders are read as one.

    Nothing is cached: each call reads the files as they are then, also while they are written.
    """

    def __init__(self, path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> None:
        self.paths = tuple(Path(each).expanduser().absolute() for each in (path, *more))

    @property
    def path(self) -> Path:
        """The folder, or the first of them."""
        return self.paths[0]

    def table(
        self, name: str, *, frames: Frames = "default", **filters: Unpack[Filters]
    ) -> pyarrow.Table:
        """A stored table, such as `kernels`, with the source line of each row that has a stack.

        `frames` chooses what the column `traceback` of the table `stacks` shows.
        """
        # This takes longer than all other imports together, and `scope` does not need it.
        import pyarrow.ipc

        stream = self._read("export", format="arrow", table=name, frames=frames, **filters)
        return pyarrow.ipc.open_stream(stream).read_all().unify_dictionaries()

    def report(
        self, *, top: int | None = None, group_by: Sequence[str] = (), **filters: Unpack[Filters]
    ) -> dict[str, Any]:
        """The report's JSON."""
        text = self._read("report", format="json", top=top, group_by=group_by, **filters)
        report: dict[str, Any] = json.loads(text)
        return report

    def findings(self, **filters: Unpack[Filters]) -> list[dict[str, Any]]:
        """What is worth changing, with the largest saving first."""
        return list(self.report(top=1, **filters)["findings"])

    def render(
        self,
        format: Literal["text", "markdown", "html"] = "text",
        *,
        top: int | None = None,
        group_by: Sequence[str] = (),
        **filters: Unpack[Filters],
    ) -> str:
        """The whole report, for people."""
        return self._read("report", format=format, top=top, group_by=group_by, **filters).decode()

    def diff(
        self,
        before: Recording | str | os.PathLike[str],
        *,
        type: str = "gpu-time",
        per: Literal["call", "second", "step", "process", "total"] | None = None,
        step_range: str | None = None,
        step_kernel: str | None = None,
        top: int | None = None,
        **filters: Unpack[Filters],
    ) -> Diff:
        """What has changed from `before` to this recording. The filters apply to both."""
        before = before if isinstance(before, Recording) else Recording(before)
        if len(before.paths + self.paths) > 2:
            raise ValueError("a diff compares one folder with one: copy each side's into one tree")
        steps = {"step_range": step_range, "step_kernel": step_kernel}
        flags = _binary.flags({"type": type, "per": per, "top": top, **steps, **filters})
        return Diff(["diff", *flags, before.path, self.path])

    def __repr__(self) -> str:
        """The text report as far as its summary."""
        try:
            text = self.render(top=3)
        except _binary.GpuflError as error:
            return f"{', '.join(map(str, self.paths))}\n{error}"
        start = re.match(r".*?^Summary\n.*?(?=\n\n|\n?\Z)", text, re.DOTALL | re.MULTILINE)
        return start[0] if start else text.rstrip()

    def _repr_html_(self) -> str | None:
        try:
            return _notebook.framed(self.render("html"))
        except _binary.GpuflError:
            # The notebook then shows the text, which has the message.
            return None

    def _read(self, command: str, **options: object) -> bytes:
        return _binary.run(command, *_binary.flags(options), *self.paths)
