"""What can be wrong with Parquet files. The commands tell these apart, and must be able to without pyarrow."""

from feedline.errors import ConfigError


class BadParquetFile(ConfigError):
    """A file is damaged, is no Parquet file, or does not fit the others."""


class NoRows(ConfigError):
    """The files are sound, but empty."""
