"""pyarrow and DuckDB as peers of the sinks. The working directory is a recording."""

import re
import sys
import tempfile
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.fs as fs
import pyarrow.parquet as pq


def files():
    return sorted(Path().glob("*/date=*/*.parquet"))


class Server(flight.FlightServerBase):
    """Compares each call's rows with the file that they came from."""

    def do_put(self, context, descriptor, reader, writer):
        version, table, date, stem, offset, ending = (part.decode() for part in descriptor.path)
        assert (version, offset, ending) == ("gpufl.v1", "0", "end")
        stored = pq.ParquetFile(f"{table}/{date}/{stem}.parquet").read()
        if reader.read_all().cast(stored.schema).equals(stored):
            print(table, "is the same")


def serve():
    server = Server("grpc://127.0.0.1:0")
    print(f"Listening on 127.0.0.1:{server.port}")
    server.serve()


def put(address):
    client = flight.connect(f"grpc://{address}")

    def send(rows, *path):
        writer, answers = client.do_put(flight.FlightDescriptor.for_path(*path), rows.schema)
        with writer:
            writer.write_table(rows)
            writer.done_writing()
            return answers.read()

    for file in files():
        rows = pq.ParquetFile(file).read()
        rows = rows.append_column("added", pa.array([f"row {n}" for n in range(rows.num_rows)]))
        place = ["gpufl.v1", *file.with_suffix("").parts]
        send(rows.slice(0, 1), *place, "0", "more")
        assert int(send(rows, *place, "0", "end").to_pybytes()) == rows.num_rows

    # A descriptor with anything but the expected values is refused, as are wrong columns.
    wrong_paths = [[*place[:i], "../x", *place[i + 1 :]] for i in range(4)]
    for batch, path in [(pa.table({"x": [1]}), place), *((rows, path) for path in wrong_paths)]:
        try:
            send(batch, *path, "0", "end")
        except pa.ArrowException:
            continue
        sys.exit(f"accepted {path}")


def check_added():
    """Prints how many files have the column that `put` adds, which must be all."""
    columns = [pq.ParquetFile(file).read()["added"].to_pylist() for file in files()]
    assert all(column == [f"row {n}" for n in range(len(column))] for column in columns)
    print(len(columns))


def bucket(address):
    return fs.S3FileSystem(
        access_key="ann",
        secret_key="hunter2",
        endpoint_override=address,
        scheme="http",
        region="us-east-1",
        allow_bucket_creation=True,
    )


def make_bucket(address):
    bucket(address).create_dir("fleet")


def check_bucket(docs, address):
    """Prints the tables in the bucket, after checking their bytes and the docs' SQL."""
    with tempfile.TemporaryDirectory() as copy:
        s3, tables = bucket(address), set()
        for entry in s3.get_file_info(fs.FileSelector("fleet/gpufl", recursive=True)):
            if entry.is_file:
                name = Path(entry.path).relative_to("fleet/gpufl")
                contents = s3.open_input_file(entry.path).read()
                assert contents == name.read_bytes(), name
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(contents)
                tables.add(name.parts[0])
        # DuckDB's S3 support is an extension that it would download, so it reads the copy.
        duckdb.sql("SET autoinstall_known_extensions = false")
        (query,) = re.findall(r"```sql\n(.*?)```", Path(docs).read_text(), re.DOTALL)
        rows = duckdb.sql(query.replace("s3://profiles/gpufl", copy)).fetchall()
        everything = "SELECT sum(duration_ns) FROM '{}/*/*.parquet'"
        raw = [duckdb.sql(everything.format(t)).fetchall()[0][0] for t in ("kernels", "transfers")]
        assert sum(row[-1] for row in rows) == sum(raw), rows
        print(*sorted(tables))


COMMANDS = {
    "serve": serve,
    "put": put,
    "check-added": check_added,
    "make-bucket": make_bucket,
    "check-bucket": check_bucket,
}
COMMANDS[sys.argv[1]](*sys.argv[2:])
