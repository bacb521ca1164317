"""Runs one DuckDB query over a recording: query.py DIR SQL."""

import re
import sys
from pathlib import Path

import duckdb

recording, query = Path(sys.argv[1]), sys.argv[2]
database = duckdb.connect()
for table in recording.iterdir():
    if re.search(rf"\b{table.name}\b", query) and any(table.glob("*/*.parquet")):
        database.read_parquet(f"{table}/*/*.parquet").create_view(table.name)
for row in database.execute(f"SELECT COLUMNS(*)::VARCHAR FROM ({query})").fetchall():
    print("|".join("null" if value is None else value for value in row))
