"""Marks a store's kernels as written in a format that does not exist yet."""

import sys
from pathlib import Path

import pyarrow.parquet as pq

for path in Path(sys.argv[1]).glob("kernels/*/*.parquet"):
    table = pq.ParquetFile(path).read()
    metadata = {"gpufl.format_version": "999", "gpufl.table": "kernels"}
    pq.write_table(table.replace_schema_metadata(metadata), path, compression="zstd")
