"""Stored recordings, as tables, reports and diffs."""

import gzip
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import polars
import pyarrow.parquet
import pytest
from jobs import FIXTURES, REPOSITORY

from gpufl_profiler import GpuflError, Recording

TRAINING = Recording(FIXTURES / "training")


@pytest.fixture
def copy(tmp_path: Path) -> Path:
    return Path(shutil.copytree(TRAINING.path, tmp_path / "copy"))


def test_a_table_has_the_rows_of_its_files() -> None:
    (file,) = TRAINING.path.glob("kernels/*/*.parquet")
    stored = pyarrow.parquet.ParquetFile(file).read()
    table = TRAINING.table("kernels").select(stored.column_names)
    assert table.to_pandas().astype(str).equals(stored.to_pandas().astype(str))


def test_pandas_polars_and_duckdb_agree_with_the_report() -> None:
    expected = {row["name"]: row["total_ns"] for row in TRAINING.report()["kernels"]}
    expected = {name: ns for name, ns in expected.items() if not name.startswith("[")}
    kernels = TRAINING.table("kernels")
    assert len(expected) > 10
    assert kernels.to_pandas().groupby("name")["duration_ns"].sum().to_dict() == expected
    by_polars = polars.DataFrame(kernels).group_by("name").agg(polars.sum("duration_ns"))
    assert dict(by_polars.iter_rows()) == expected
    by_duckdb = duckdb.execute("SELECT name, sum(duration_ns) FROM kernels GROUP BY name")
    assert dict(by_duckdb.fetchall()) == expected


def test_rows_have_the_source_lines_of_the_report() -> None:
    found: Counter[tuple[object, ...]] = Counter()
    columns = ["source_function", "source_file", "source_line", "duration_ns"]
    for table in ("kernels", "transfers"):
        for row in TRAINING.table(table).select(columns).to_pylist():
            *place, nanoseconds = row.values()
            found[tuple(place)] += nanoseconds
    lines = TRAINING.report()["lines"]
    assert len(lines) > 5
    assert found == {tuple(row["source"].values()): row["total_ns"] for row in lines}


def test_a_join_to_stacks_keeps_each_row_once(copy: Path) -> None:
    (file,) = copy.glob("stacks/*/*.parquet")
    shutil.copy(file, file.with_name(file.name.replace("-000000", "-000001")))
    run = Recording(copy)
    copies = run.table("transfers", kernel="host_to_device", range="load").to_pandas()
    joined = copies.merge(run.table("stacks", frames="python").to_pandas(), on="stack_id")
    tracebacks = [re.sub(r"\(.*/", "(", text) for text in joined["traceback"]]
    calls = ["<module> (train.py:43)", "main (train.py:39)", "train_step (train.py:14)"]
    assert tracebacks == ["\n".join([*calls, "load_batch (train.py:9)"])] * 10


def test_every_table_opens_whole_though_its_writer_was_killed() -> None:
    assert list(FIXTURES.glob("every_table/*/*/*.arrows"))
    with gzip.open(FIXTURES / "every_table.ndjson.gz") as export:
        expected = Counter(json.loads(row)["table"] for row in export)
    run = Recording(FIXTURES / "every_table")
    # That export has only the lookups that other rows use, and coverage has since been completed.
    for table in expected.keys() - {"recordings", "processes", "devices", "stacks", "coverage"}:
        assert len(run.table(table)) == expected[table], table
    assert set(run.table("untimed_launches")["stack_id"]) <= set(run.table("stacks")["stack_id"])


def test_a_table_with_no_files_is_empty_and_has_its_columns(copy: Path) -> None:
    shutil.rmtree(copy / "kernels")
    empty = Recording(copy).table("kernels")
    assert (len(empty), empty.schema) == (0, TRAINING.table("kernels").schema)
    assert list(empty.to_pandas().columns) == polars.DataFrame(empty).columns == empty.column_names


def test_a_damaged_file_is_a_warning(copy: Path) -> None:
    (file,) = copy.glob("stacks/*/*.parquet")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.warns(RuntimeWarning, match=file.name):
        kernels = Recording(copy).table("kernels")
    assert kernels["source_function"].null_count == len(kernels) == 1510


def test_filters_reach_tables_and_reports() -> None:
    count = len(TRAINING.table("kernels", range="forward", pid=[1, 915], since="+1s"))
    assert 0 < count < 1510
    assert TRAINING.report(range="forward")["totals"]["kernel_count"] == count
    assert len(TRAINING.table("kernels", match={"service_name": "train.py"})) == 1510
    assert len(TRAINING.table("kernels", match="service_name!=train.py")) == 0
    assert len(TRAINING.table("kernels", kernel="-none-")) == 0


def test_folders_are_read_as_one() -> None:
    other = FIXTURES / "every_table"
    both = Recording(TRAINING.path, other)
    assert len(both.table("kernels")) == 1510 + len(Recording(other).table("kernels"))
    with pytest.raises(ValueError, match="one folder"):
        both.diff(TRAINING)


def test_findings_are_those_of_the_report() -> None:
    (finding,) = TRAINING.findings()
    assert (finding["kind"], finding["source"]["line"]) == ("starved_input", 9)
    assert finding["title"] in TRAINING.render("markdown")


def test_a_diff_goes_from_its_argument_to_the_recording() -> None:
    other = Recording(FIXTURES / "every_table")
    with pytest.warns(RuntimeWarning, match="cut short"):
        diff = TRAINING.diff(other.path, per="total")
    before, after = (run.report()["totals"]["gpu_time_ns"] for run in (other, TRAINING))
    assert (diff.report["a"]["total"], diff.report["b"]["total"]) == (before, after)
    assert diff.change == pytest.approx(after / before - 1)
    assert repr(diff).startswith(f"B against A: {diff.change:+.1%}")


def test_errors_have_the_binarys_message(tmp_path: Path) -> None:
    with pytest.raises(GpuflError, match=f"^{tmp_path}/absent does not exist"):
        Recording(tmp_path / "absent").report()
    with pytest.raises(GpuflError, match=r"(?s)'kernel'.*possible values.*kernels"):
        TRAINING.table("kernel")


def test_a_terminal_shows_findings_and_the_summary(tmp_path: Path) -> None:
    headings = [line for line in repr(TRAINING).splitlines()[2:] if line[:1].isalpha()]
    assert headings == ["Findings", "Summary"]
    assert "Median step" in repr(TRAINING)
    assert "does not exist" in repr(Recording(tmp_path / "absent"))
    assert Recording(tmp_path / "absent")._repr_html_() is None


def test_the_manuals_examples_of_reading_run(
    copy: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.chdir(copy.parent)
    for name in ("run", "before"):
        Path(name).symlink_to(copy)
    manual = (REPOSITORY / "docs/python.md").read_text().partition("## Read a recording")[2]
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec("\n".join(examples), {})
    assert "Starved input pipeline" in capsys.readouterr().out
