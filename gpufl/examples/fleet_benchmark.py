"""Times `gpufl fleet` on a made-up day of 1,000 GPUs, and checks its totals.

target/tools/venv/bin/python gpufl/examples/fleet_benchmark.py target/release/gpufl DIR

The store is written into DIR, unless it is there. It has the files of agents on hosts with eight
GPUs: one for each table and ten minutes, and a rollup for each twenty but the last. The query
begins inside the first rollup. So it reads the first and last two files of each table, which have
all their rows. The files between have two rows each, which would spoil the totals if read.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIXTURE = Path(__file__).parents[2] / "tests/fixtures/training"
SECOND = 10**9
DATE, MIDNIGHT = "2025-03-01", 1_740_787_200 * SECOND
SINCE, HOURS = f"{DATE}T00:06:00Z", 23.9
FILE_SECONDS, FILES, GPUS = 600, 144, 8
READ = (0, 1, FILES - 2, FILES - 1)
# For one GPU and interval: how many rows and lines each type has, and the seconds that they sum to.
TYPES = {
    "gpu-time": (200, 20, 8),
    "launches": (200, 20, 1),
    "cpu-time": (190, 19, 9),
    "sync-wait": (10, 5, 7),
}
# A rollup's starts and lengths in seconds. Files end inside a bucket, so one has two parts.
PIECES = np.array([[0, 150, 300, 600, 900], [150, 150, 300, 300, 300]])
TIME = pa.timestamp("ns", "UTC")


def fixture(table: str) -> pa.Table:
    return pq.ParquetFile(next(FIXTURE.glob(f"{table}/*/*.parquet"))).read()


def texts(values: list[str], indices: np.ndarray, mask: np.ndarray | None = None) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), values, mask=mask)


def rows(table: str, count: int, **columns: object) -> pa.Table:
    """Columns that are not given repeat the first value that the fixture has."""
    like, first, arrays = fixture(table), np.zeros(count, dtype=int), {}
    for field in like.schema:
        given, stored = columns.pop(field.name, None), like[field.name]
        if given is not None:
            is_array = isinstance(given, pa.Array)
            arrays[field.name] = given if is_array else pa.array(given, field.type)
        elif field.type == pa.string():
            arrays[field.name] = texts([stored[0].as_py() or ""], first)
        else:
            arrays[field.name] = stored.take(first)
    return pa.table(arrays | columns)


def lines(numbers: np.ndarray, mask: np.ndarray | None = None) -> dict[str, pa.Array]:
    return {
        "source_function": texts([f"Layer{it}.forward" for it in range(20)], numbers, mask),
        "source_file": texts([f"/app/model/part{it}.py" for it in range(4)], numbers % 4, mask),
        "source_line": pa.array(numbers + 1, pa.uint32(), mask=mask),
    }


class Host:
    def __init__(self, store: Path, number: int) -> None:
        self.store, self.number, self.recording = store, number, str(uuid.UUID(int=number))
        self.ids = np.arange(GPUS) + 1 + number * GPUS
        self.gpus = [f"GPU-{uuid.UUID(int=int(it))}" for it in self.ids]
        self.random = np.random.default_rng(number)

    def path(self, name: str, number: int) -> Path:
        return self.store / name / f"date={DATE}" / f"{self.recording}-{number:06}.parquet"

    def write(self, name: str, table: pa.Table, number: int = 0, **metadata: str) -> None:
        """Writes the table as the file with this number, later by the time of those before it."""
        seconds, first = FILE_SECONDS * (2 if name == "rollups" else 1), np.zeros(len(table))
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns["host"] = texts([f"node{self.number}"], first)
        columns["recording_id"] = texts([self.recording], first)
        clock = table.column_names[0]
        if number:
            times = table[clock].cast(pa.int64()).to_numpy()
            columns[clock] = pa.array(times + number * seconds * SECOND, TIME)
        earlier = [f"{it * seconds}:{(it + 1) * seconds}" for it in reversed(range(number))]
        metadata |= {"format_version": "1", "table": name, "earlier_files": ",".join(earlier[:128])}
        table, path = pa.table(columns), self.path(name, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        options = {"compression": "zstd", "write_statistics": [clock, "duration_ns"]}
        with pq.ParquetWriter(path, table.schema, store_schema=False, **options) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({f"gpufl.{key}": it for key, it in metadata.items()})

    def write_day(self) -> None:
        labels = [[("job_id", str(self.number // 4))]] * GPUS
        self.write("recordings", rows("recordings", 1, start=[MIDNIGHT]))
        self.write("processes", rows("processes", GPUS, process_id=self.ids, labels=labels))
        self.write("devices", rows("devices", GPUS, device_uuid=self.gpus))
        tables, first = {"aggregates": self.aggregates(), **self.readings()}, Host(self.store, 0)
        for name, table in tables.items():
            for number in range(FILES):
                if number in READ:
                    self.write(name, table, number)
                elif self.number == 0:
                    self.write(name, table.take([0, len(table) - 1]), number)
                else:
                    self.path(name, number).hardlink_to(first.path(name, number))
        rollup = self.rollup()
        for number in range(FILES // 2 - 1):
            files = [self.path(name, 2 * number + it) for name in tables for it in (0, 1)]
            names = ",".join(f"{it.parts[-3]}/{it.stem}" for it in files)
            self.write("rollups", rollup, number, sources=names)

    def aggregates(self) -> pa.Table:
        counts, line_counts, seconds = np.array(list(TYPES.values())).T
        kinds = np.repeat(np.arange(len(TYPES)), counts)
        interval, gpu, site = np.indices((FILE_SECONDS // 10, GPUS, len(kinds))).reshape(3, -1)
        kind = kinds[site]
        # Neighbouring rows get opposite noise, so values vary and the sums are known.
        noise = self.random.integers(SECOND // 400, size=len(site) // 2)
        return rows(
            "aggregates",
            len(site),
            start=MIDNIGHT + interval * 10 * SECOND,
            profile_type=texts(list(TYPES), kind),
            value=(seconds * SECOND // counts)[kind] + np.stack([noise, -noise], axis=1).ravel(),
            estimated=kind != 2,
            process_id=self.ids[gpu],
            stack_id=self.random.integers(2**62, size=len(kinds))[site],
            device_uuid=texts(self.gpus, gpu, kind >= 2),
            **lines(self.random.permutation(len(kinds))[site] % line_counts[kind]),
        )

    def readings(self) -> dict[str, pa.Table]:
        """Each GPU has a reading every 5 s, and a window in every interval."""
        fives, gpu = np.indices((FILE_SECONDS // 5, GPUS)).reshape(2, -1)
        times, ids, gpus = MIDNIGHT + fives * 5 * SECOND, self.ids[gpu], texts(self.gpus, gpu)
        count, is_window, others = len(times), fives % 2, pa.array(gpu * 0, pa.uint32())
        return {
            "coverage": rows(
                "coverage",
                count,
                start=times,
                duration_ns=np.where(is_window, SECOND // 10, 10 * SECOND),
                state=texts(["sampled", "window"], is_window),
                process_id=ids,
            ),
            "device_metrics": rows(
                "device_metrics", count, time=times, device_uuid=gpus, other_processes=others
            ),
            "process_metrics": rows(
                "process_metrics", count, time=times, device_uuid=gpus, process_id=ids
            ),
        }

    def rollup(self) -> pa.Table:
        """What the files above sum to."""
        measures = {name: it[1:] for name, it in TYPES.items() if name != "launches"}
        measures |= {"sampled": (1, 10), "window": (1, 0), "listed": (1, 0)}
        counts, seconds = np.array(list(measures.values())).T
        kinds = np.repeat(np.arange(len(measures)), counts)
        piece, gpu, site = np.indices((PIECES.shape[1], GPUS, len(kinds))).reshape(3, -1)
        kind, (start, length) = kinds[site], PIECES[:, piece] * SECOND
        noise = self.random.integers(1000, size=len(site)) * (kind < 3)
        columns = {
            "start": pa.array(MIDNIGHT + start, TIME),
            "duration_ns": length,
            "measure": texts(list(measures), kind),
            "value": length * seconds[kind] // 10 // counts[kind] + noise,
            "estimated": kind == 0,
            **lines(site % counts[kind], kind >= 3),
            "process_id": self.ids[gpu],
            "stack_id": pa.array(self.random.integers(2**62, size=len(site)), mask=kind >= 3),
            "device_uuid": texts(self.gpus, gpu, ~np.isin(kind, [0, 5])),
        }
        return pa.table(columns).take(np.lexsort((gpu, kind, piece)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpufl")
    parser.add_argument("store", type=Path)
    parser.add_argument("--hosts", type=int, default=125)
    options = parser.parse_args()
    if not options.store.exists():
        for number in range(options.hosts):
            Host(options.store, number).write_day()
    command = [options.gpufl, "fleet", options.store, "--format=json", "--since", SINCE]
    began = time.monotonic()
    totals = json.loads(subprocess.check_output([*command, "--duckdb", sys.executable]))["totals"]
    seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    gpus = options.hosts * GPUS
    hours = [round(totals[key] / SECOND / 3600 / gpus, 3) for key in ("used_ns", "wasted_ns")]
    if hours != [round(HOURS * share, 3) for share in (0.8, 0.2)]:
        sys.exit(f"wrong totals: {totals}")
    print(
        f"{gpus} GPUs: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{usage.ru_maxrss / 1024:.0f} MiB"
    )


if __name__ == "__main__":
    main()
