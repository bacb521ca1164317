"""Times `gpufl fleet` on a made-up day of 1,000 GPUs, and checks its totals.

target/tools/venv/bin/python gpufl/examples/fleet_benchmark.py target/release/gpufl DIR

The store is written into DIR, unless it is there. It has the files of agents on hosts with eight
GPUs: one for each table and ten minutes, with a window and a reading of each GPU every second.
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
FILE_SECONDS, FILES, GPUS = 600, 144, 8
# The rows of one GPU and interval, for each unit of --scale. Its GPU time sums to 8 s.
TYPES = ["gpu-time"] * 8 + ["launches"] * 8 + ["cpu-time"] * 3 + ["sync-wait"]


def fixture(table: str) -> pa.Table:
    return pq.ParquetFile(next(FIXTURE.glob(f"{table}/*/*.parquet"))).read()


def rows(table: str, count: int, **columns: object) -> pa.Table:
    """Columns that are not given repeat the first value that the fixture has."""
    like, first = fixture(table), np.zeros(count, dtype=int)
    arrays = [
        pa.array(columns[field.name], field.type)
        if field.name in columns
        else like[field.name].take(first)
        for field in like.schema
    ]
    return pa.Table.from_arrays(arrays, schema=like.schema)


def write(store: Path, name: str, host: int, table: pa.Table, files: int = 1) -> None:
    """Writes the table, and then copies that are each ten minutes later."""
    recording = str(uuid.UUID(int=host))
    for column, text in [("host", f"node{host}"), ("recording_id", recording)]:
        index = table.schema.get_field_index(column)
        table = table.set_column(index, table.field(index), pa.repeat(text, len(table)))
    folder = store / name / f"date={DATE}"
    folder.mkdir(parents=True, exist_ok=True)
    clock, first = table.field(0), table.column(0)
    for number in range(files):
        if number:
            later = first.cast(pa.int64()).to_numpy() + number * FILE_SECONDS * SECOND
            table = table.set_column(0, clock, pa.array(later, clock.type))
        with pq.ParquetWriter(
            folder / f"{recording}-{number:06}.parquet",
            table.schema,
            compression="zstd",
            store_schema=False,
            write_statistics=[clock.name, "duration_ns"],
        ) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"gpufl.format_version": "1", "gpufl.table": name})


def write_host(store: Path, host: int, scale: int) -> None:
    ids = np.arange(GPUS) + 1 + host * GPUS
    gpus = np.array([f"GPU-{uuid.UUID(int=int(number))}" for number in ids])
    labels = [[("job_id", str(host // 4))]] * GPUS
    write(store, "recordings", host, rows("recordings", 1, start=[MIDNIGHT]))
    write(store, "processes", host, rows("processes", GPUS, process_id=ids, labels=labels))
    write(store, "devices", host, rows("devices", GPUS, device_uuid=gpus))
    write(store, "stacks", host, fixture("stacks"))

    types = np.repeat(TYPES, scale)
    interval, gpu, site = np.indices((FILE_SECONDS // 10, GPUS, len(types))).reshape(3, -1)
    stacks = fixture("stacks")["stack_id"].to_numpy()
    # Neighbouring rows get opposite noise, so values vary and the sums are known.
    noise = np.random.default_rng(host).integers(SECOND // 4 // scale, size=len(site) // 2)
    aggregates = rows(
        "aggregates",
        len(site),
        start=MIDNIGHT + interval * 10 * SECOND,
        profile_type=types[site],
        value=SECOND // scale + np.stack([noise, -noise], axis=1).ravel(),
        estimated=np.ones(len(site), dtype=bool),
        process_id=ids[gpu],
        stack_id=stacks[site % len(stacks)],
        device_uuid=pa.array(gpus[gpu], mask=np.isin(types[site], ["cpu-time", "sync-wait"])),
    )
    write(store, "aggregates", host, aggregates, FILES)

    second, gpu = np.indices((FILE_SECONDS, GPUS)).reshape(2, -1)
    times, tens = MIDNIGHT + second * SECOND, second % 10 == 0
    coverage = rows(
        "coverage",
        len(times) + tens.sum(),
        start=np.concatenate([times, times[tens]]),
        duration_ns=[SECOND // 50] * len(times) + [10 * SECOND] * tens.sum(),
        state=["window"] * len(times) + ["sampled"] * tens.sum(),
        process_id=np.concatenate([ids[gpu], ids[gpu[tens]]]),
    )
    write(store, "coverage", host, coverage, FILES)
    readings = rows("device_metrics", len(times), time=times, device_uuid=gpus[gpu])
    readings = readings.append_column("other_processes", pa.array(gpu * 0, pa.uint32()))
    write(store, "device_metrics", host, readings, FILES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpufl")
    parser.add_argument("store", type=Path)
    parser.add_argument("--hosts", type=int, default=125)
    parser.add_argument("--scale", type=int, default=1, help="times 20 rows for each GPU and 10 s")
    options = parser.parse_args()
    if not options.store.exists():
        for host in range(options.hosts):
            write_host(options.store, host, options.scale)
    command = [options.gpufl, "fleet", options.store, "--format=json", "--duckdb", sys.executable]
    began = time.monotonic()
    totals = json.loads(subprocess.check_output(command))["totals"]
    seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    gpus = options.hosts * GPUS
    hours = [round(totals[key] / SECOND / 3600 / gpus, 3) for key in ("used_ns", "wasted_ns")]
    if hours != [19.2, 4.8]:
        sys.exit(f"wrong totals: {totals}")
    print(
        f"{gpus} GPUs, {gpus * 8640 * len(TYPES) * options.scale:,} aggregates: {seconds:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"
    )


if __name__ == "__main__":
    main()
