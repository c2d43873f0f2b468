"""Writing rows in each kind of file, and reading them back."""

import csv
import json

import pyarrow
import pyarrow.parquet

from zoo.data import DataConfig
from zoo.data.readers import formats
from zoo.data.readers.records import Tally

KINDS = ["jsonl", "json", "parquet", "csv", "tsv"]


def write_parquet(path, rows, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), path, **options)
    return path


def write(path, rows):
    """In the format that the name gives. A table's cell holds a list as JSON."""
    if path.suffix == ".parquet":
        write_parquet(path, rows, row_group_size=2)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow(json.dumps(x) if isinstance(x, list) else x for x in row.values())
    return path


def read(path, **keys):
    return list(formats.read(path, DataConfig(**keys), Tally()))


def texts(path, **keys):
    return [record.text for record in read(path, **keys)]
