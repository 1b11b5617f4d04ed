"""Parquet files, read where they lie. pyarrow is imported when the first of them is opened."""

from feedline.sources.parquet.dataset import FILES, Parquet, ParquetReader, rows_of, segment_order
from feedline.sources.parquet.faults import BadParquetFile, NoRows

__all__ = ["FILES", "BadParquetFile", "NoRows", "Parquet", "ParquetReader", "rows_of", "segment_order"]
