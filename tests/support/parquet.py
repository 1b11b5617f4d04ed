"""Parquet files for the tests, written by pyarrow."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.common import picture


def jpeg(number, width=40, height=32, **options):
    file = io.BytesIO()
    picture(number, width, height).save(file, "JPEG", quality=90, **options)
    return file.getvalue()


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)
    return path


def image_files(folder, compression, counts=(12, 0, 17), images=jpeg, **options):
    """Write files of (image, label) in the layout of `datasets`. A label is its row's number."""
    schema = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()})
    for file, (count, stop) in enumerate(zip(counts, np.cumsum(counts), strict=True)):
        rows = [{"image": {"bytes": images(n), "path": f"{n}.jpg"}, "label": n} for n in range(stop - count, stop)]
        settings = {"compression": compression, "row_group_size": 5} | options
        write_parquet(folder / f"{file}.parquet", pa.Table.from_pylist(rows, schema), **settings)
    return folder
