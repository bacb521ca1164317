"""Reads the store in the working directory, which other_readers.rs wrote."""

import re
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FINISHED_NS = sum(1000 + n for n in range(9))


def main() -> None:
    kernels = pq.read_table("kernels")
    assert kernels.num_rows == 9
    assert kernels.schema.field("start").type == pa.timestamp("ns", tz="UTC")
    assert kernels.schema.field("name").type == pa.string()
    assert kernels["start"][0].value % 10**9 == 123_456_789
    assert pd.read_parquet("kernels")["duration_ns"].sum() == FINISHED_NS

    metadata = pq.read_metadata(next(Path("kernels").glob("*/*.parquet")))
    assert metadata.metadata[b"gpufl.format_version"] == b"1"
    assert metadata.row_group(0).column(0).compression == "ZSTD"

    (live,) = Path("kernels").glob("*/_*.arrows")
    names = pa.ipc.open_stream(live.read_bytes()).read_all()["name"].to_pylist()
    assert names == ["gemm<float, 4>", "relu"]

    duckdb.sql("SET autoinstall_known_extensions = false; SET TimeZone = 'UTC'")
    misplaced = "SELECT count(*) FROM 'kernels/*/*.parquet' WHERE start::DATE != date"
    assert duckdb.sql(misplaced).fetchall() == [(0,)]
    labels = "SELECT DISTINCT rank, labels['team'] FROM 'processes/*/*.parquet'"
    assert duckdb.sql(labels).fetchall() == [("3", "vision")]

    # Each query in the docs splits all GPU time, and ends in that column.
    queries = re.findall(r"```sql\n(.*?)```", Path(sys.argv[1]).read_text(), re.DOTALL)
    assert queries
    for query in queries:
        rows = duckdb.sql(query).fetchall()
        assert sum(row[-1] for row in rows) == FINISHED_NS, (query, rows)


main()
