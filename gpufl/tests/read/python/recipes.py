"""Runs every recipe in the docs on ./run1, and compares each result with gpufl's JSON report."""

import json
import re
import sys
from pathlib import Path

import duckdb

text, report = Path(sys.argv[1]).read_text(), json.loads(Path(sys.argv[2]).read_text())
may_be_empty = "--sparse" in sys.argv
database, variables, results = duckdb.connect(), {}, {}
for section in text.split("\n### ")[1:]:
    title = section.partition("\n")[0]
    language, code = re.search(r"```(sql|python)\n(.*?)```", section, re.DOTALL).groups()
    if language == "sql":
        results[title] = database.execute(code).fetchall()
    else:
        exec(code, variables)
        results[title] = variables.get("result")


def check(title, expected, pick=lambda row: row):
    found = sorted(map(pick, results.pop(title)))
    assert (found or may_be_empty) and found == sorted(expected), (title, found, sorted(expected))


kernels = [(k["name"], k["count"], k["total_ns"]) for k in report["kernels"]]
results.pop("Views")
check("GPU time by kernel", kernels)
check(
    "GPU time by your own lines",
    [(row["source"]["file"], row["source"]["line"], row["total_ns"]) for row in report["lines"]],
)
check("GPU time by range", [(row["name"], row["total_ns"]) for row in report["ranges"]])
check(
    "Copy bandwidth",
    [(row["bytes"], row["total_ns"]) for row in report["transfers"]],
    lambda row: row[3:5],
)
check(
    "Lines that wait",
    [(row["source"]["line"], row["count"], row["total_ns"]) for row in report["waits"]],
    lambda row: row[1:],
)
check(
    "Compute and NCCL time by rank",
    [(row["rank"], row["compute_ns"], row["collective_ns"]) for row in report["ranks"]],
)
check("Losses", report["losses"].items())

minutes = results.pop("GPU time per minute, over months")
assert sum(row[-1] for row in minutes) == report["totals"]["gpu_time_ns"], minutes

quantiles = dict(results.pop("Duration quantiles"))
for kernel in filter(lambda kernel: kernel["duration"], report["kernels"]):
    ours = [kernel["duration"][field] for field in ("median_ns", "p90_ns", "p99_ns")]
    for sketched, exact in zip(ours, quantiles[kernel["name"]], strict=True):
        assert abs(sketched - exact) <= exact / 128, (kernel["name"], sketched, exact)

by_kernel = results.pop("Kernels as a data frame")
assert by_kernel.to_dict() == {name: ns for name, _, ns in kernels}, by_kernel
busy = results.pop("Busy time as a union over streams")
assert busy.to_dict() == {gpu["device_uuid"]: gpu["busy_ns"] for gpu in report["devices"]}, busy
steps = results.pop("Step times")
count = sum(row["count"] for row in report["ranges"] if row["name"] == "step")
assert (count or may_be_empty) and steps["count"].sum() == count, steps

assert not results, f"these recipes are not checked: {list(results)}"
print("the recipes agree with the report")
