"""Reads a recording with pyarrow alone, so that gpufl's own reader is not taken on trust."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

Row = dict[str, Any]
TimeRange = Mapping[str, int]
"""`start_ns` and `end_ns`, by the wall clock."""

INCOMPLETE = {"[truncated]", "[unwind failed]", "[stack lost]", "[launch not seen]"}
# The last form is for a stripped C library, in which the first function of a thread has no name.
THREAD_ROOT = re.compile(r"_start$|__libc_start_main|_*(GI_+)?clone|start_thread|libc[.-].*\+0x")


@dataclass(frozen=True)
class Frame:
    kind: str
    function: str
    file: str | None
    line: int | None

    def __str__(self) -> str:
        if self.kind == "python":
            return f"{self.function} ({Path(self.file or '').name}:{self.line})"
        return self.function

    def is_in(self, script: str) -> bool:
        return self.kind == "python" and Path(self.file or "").name == script and bool(self.line)


@dataclass(frozen=True)
class Group:
    """The events that share a stack, a name and a range path."""

    frames: tuple[Frame, ...]
    name: str | None
    range_path: str | None
    count: int
    total: int

    def calls(self, *functions: str) -> bool:
        """Whether the stack holds these functions or markers, in this order from the root."""
        names = (frame.function for frame in self.frames)
        return all(function in names for function in functions)

    @property
    def rooted(self) -> bool:
        """Whether the stack is whole: gpufl says so, and it begins where a thread begins."""
        return not any(frame.function in INCOMPLETE for frame in self.frames) and any(
            THREAD_ROOT.match(frame.function) for frame in self.frames[:2]
        )

    def __str__(self) -> str:
        shown = [str(frame)[:70] for frame in self.frames if frame.kind != "interpreter"]
        return ";".join([*shown, (self.name or "")[:70]])


@dataclass(frozen=True)
class Profile:
    groups: list[Group]

    @property
    def count(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def total(self) -> int:
        return sum(group.total for group in self.groups)

    def where(self, keep: Callable[[Group], bool]) -> "Profile":
        return Profile([group for group in self.groups if keep(group)])

    def under(self, *functions: str) -> "Profile":
        return self.where(lambda group: group.calls(*functions))

    def named(self, text: str) -> "Profile":
        return self.where(lambda group: text in (group.name or ""))

    def counts_by(self, key: Callable[[Group], str | None]) -> dict[str | None, int]:
        counts: Counter[str | None] = Counter()
        for group in self.groups:
            counts[key(group)] += group.count
        return dict(counts)

    def heaviest(self, limit: int) -> list[Group]:
        return sorted(self.groups, key=lambda group: -group.total)[:limit]


class Recording:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table | None:
        """All of a table, with times as integers. None if it has no files."""
        files = sorted(self.folder.glob(f"{name}/*/*.parquet"))
        if not files:
            return None
        table = pa.concat_tables(pq.ParquetFile(file).read(columns) for file in files)
        fields = [
            field.with_type(pa.int64()) if pa.types.is_timestamp(field.type) else field
            for field in table.schema
        ]
        return table.cast(pa.schema(fields)).unify_dictionaries()

    def rows(self, name: str, columns: list[str] | None = None) -> list[Row]:
        table = self.table(name, columns)
        return [] if table is None else list(table.to_pylist())

    def profile(
        self, table: str, name: str, value: str | None = None, during: TimeRange | None = None
    ) -> Profile:
        """Sums a `value` column, or just the weights, by stack, `name` column and range path."""
        keys = ["stack_id", name, "range_path"]
        events = self.table(table, [*keys, "start", "weight", *([value] if value else [])])
        if events is None:
            return Profile([])
        if during:
            start = pc.field("start")
            events = events.filter((start >= during["start_ns"]) & (start < during["end_ns"]))
        values = pc.cast(events[value], pa.float64()) if value else 1.0
        events = events.append_column("value", pc.multiply(events["weight"], values))
        sums = events.group_by(keys).aggregate([("weight", "sum"), ("value", "sum")])
        return Profile(
            [
                Group(
                    self.stacks[row["stack_id"]],
                    row[name],
                    row["range_path"],
                    round(row["weight_sum"]),
                    round(row["value_sum"] or 0),
                )
                for row in sums.to_pylist()
            ]
        )

    def kernels(self, during: TimeRange | None = None) -> Profile:
        return self.profile("kernels", "name", "duration_ns", during)

    def gpu_time(self, during: TimeRange | None = None) -> Profile:
        """Kernels, copies and memsets."""
        transfers = self.profile("transfers", "direction", "duration_ns", during)
        return Profile(self.kernels(during).groups + transfers.groups)

    @cached_property
    def stacks(self) -> dict[object, tuple[Frame, ...]]:
        return {
            row["stack_id"]: tuple(
                Frame(frame["kind"], frame["function"], frame["file"], frame["line"])
                for frame in row["frames"]
            )
            for row in self.rows("stacks")
        }

    def losses(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for row in self.rows("losses"):
            counts[row["reason"]] += row["count"]
        return dict(+counts)

    def states(self) -> list[str]:
        """The coverage states that occur, in the order of their first appearance."""
        rows = sorted(self.rows("coverage"), key=lambda row: row["start"])
        return list(dict.fromkeys(row["state"] for row in rows))

    def describe(self) -> str:
        """What someone without the recording needs to see why a check failed."""
        tables = {name: self.rows(name) for name in ("losses", "coverage", "untimed_launches")}
        pids_with_losses = {row["pid"] for row in tables["losses"]}
        lines = []
        for table, rows in tables.items():
            rows.sort(key=lambda row: row["pid"] not in pids_with_losses)
            lines += [f"{table}: {row}" for row in rows[:100]]
        untimed = self.profile("untimed_launches", "api")
        work = Profile(self.gpu_time().groups + untimed.groups)
        for title, profile in [
            ("heaviest stacks", work),
            ("heaviest stacks that reach no root", work.where(lambda group: not group.rooted)),
        ]:
            lines += ["", f"{title}, with nanoseconds and counts:"]
            lines += [f"{group} {group.total} {group.count}" for group in profile.heaviest(25)]
        return "\n".join(lines) + "\n"
