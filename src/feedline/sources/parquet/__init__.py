"""Parquet files, read where they lie. pyarrow is imported when the first of them is opened."""

from feedline.sources.parquet.dataset import FILES, Parquet, ParquetReader, block_order, rows_of
from feedline.sources.parquet.faults import BadParquetFile, NoRows

__all__ = ["FILES", "BadParquetFile", "NoRows", "Parquet", "ParquetReader", "block_order", "rows_of"]
