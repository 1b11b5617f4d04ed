"""Calls a file by the name of its format, for the errors of a reader that was given something else."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    remedy: str
    endings: tuple[str, ...] = ()
    magic: bytes = rb"(?!)"  # This is a regular expression for the beginning of such a file.

    def __str__(self) -> str:
        return f"{self.name}; {self.remedy}"


_UNPACK = "unpack it, and name what comes out"
_OWN_DATASET = "read it in a dataset class of your own, and pass that to the loader"
_CONVERT = "convert it to JPEG or PNG"
_EXPORT = "save the table as CSV"

# Formats that are zip archives inside stand before zip itself.
_FORMATS = (
    Format("a workbook", _EXPORT, (".xlsx", ".xls", ".ods", ".numbers"), rb"\xd0\xcf\x11\xe0"),
    Format("a NumPy file", "load it with NumPy; feedline.Arrays takes arrays", (".npy", ".npz"), rb"\x93NUMPY"),
    Format("a pickle", "load it yourself if you trust it", (".pkl", ".pickle", ".pt", ".pth"), rb"\x80[\x02-\x05]"),
    Format("a zip archive", _UNPACK, (".zip",), rb"PK(\x03\x04|\x05\x06)"),
    Format("a 7z archive", _UNPACK, (".7z",), rb"7z\xbc\xaf"),
    Format("a RAR archive", _UNPACK, (".rar",), rb"Rar!\x1a"),
    Format("a tar archive", "read it with feedline.Tars, or unpack it", (".tar",), rb".{257}ustar"),
    Format(
        "a compressed file",
        _UNPACK,
        (".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4"),
        rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",
    ),
    Format("a Parquet file", "read it with feedline.Parquet", (".parquet",), rb"PAR1\x15"),
    Format("an Arrow file", "open it with Hugging Face's datasets", (".arrow", ".feather"), rb"ARROW1"),
    Format("an HDF5 file", _OWN_DATASET, (".h5", ".hdf5"), rb"\x89HDF"),
    Format("a MATLAB file", "load it with scipy.io.loadmat", (".mat",), rb"MATLAB \d"),
    Format("an LMDB database", _OWN_DATASET, (".mdb", ".lmdb"), rb".{16}\xde\xc0\xef\xbe"),
    Format("an SQLite database", _OWN_DATASET, (".sqlite",), rb"SQLite format 3"),
    Format("a TFRecord file", "write its records as tar shards", (".tfrecord", ".tfrecords", ".tfrec")),
    Format("a RecordIO file", "write its records as tar shards", (".rec",), rb"\x0a\x23\xd7\xce"),
    Format("a Mosaic shard", "open it with mosaicml-streaming, or write tar shards", (".mds",)),
    Format("an FFCV file", "use the images from which it was made", (".beton", ".ffcv")),
    Format("a Git LFS pointer", "fetch the real file with `git lfs pull`", (), rb"version https://git-lfs"),
    Format("a web page", "its download has probably failed, so fetch it again", (), rb"(?i:\s*<(!doctype html|html))"),
    Format("a PDF document", _CONVERT, (), rb"%PDF-"),
    Format("an SVG drawing", _CONVERT, (".svg",), rb"\s*(<\?xml.*)?<svg"),
    Format(
        "a HEIF image",
        f"call pillow_heif.register_heif_opener() first, or {_CONVERT}",
        (".heic", ".heif"),
        rb".{4}ftyp(hei|hev|mif1|msf1)",
    ),
    Format("a JPEG XL image", f"import pillow_jxl first, or {_CONVERT}", (".jxl",), rb"\xff\x0a|\0\0\0\x0cJXL "),
    Format("a DICOM image", f"{_CONVERT}, or {_OWN_DATASET}", (".dcm", ".dicom"), rb".{128}DICM"),
    Format("an OpenEXR image", f"{_CONVERT}, or {_OWN_DATASET}", (".exr",), rb"v/1\x01"),
    Format("a Photoshop image", _CONVERT, (".psd",), rb"8BPS"),
    Format("a video", _OWN_DATASET, (".mp4", ".mov", ".avi", ".mkv", ".webm"), rb".{4}ftyp(isom|mp4|qt)"),
)

# These are images too, although torchvision's folders skip them.
OTHER_PHOTO_ENDINGS = (
    *(".jfif", ".jpe", ".avif", ".heic", ".heif", ".jxl", ".gif", ".jp2", ".pbm", ".pnm", ".tga"),
    *(".jif", ".pjpeg", ".jpg_large", ".mpo", ".hif", ".j2k", ".apng"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".dcm", ".exr"),
)

BEGINNING_BYTES = 512  # This much of a file is enough to tell its format.


def format_of(name: str = "", beginning: bytes = b"") -> Format | None:
    """Tell a file's format by its first bytes, or else by its ending. Pass the name only if the file cannot be read."""
    by_content = [each for each in _FORMATS if re.match(each.magic, beginning[:BEGINNING_BYTES], re.DOTALL)]
    by_ending = [each for each in _FORMATS if re.sub(r"-\d+-of-\d+$", "", name).lower().endswith(each.endings)]
    is_zip = beginning.startswith(b"PK") and not name.endswith(".tar")
    return next(iter(by_ending + by_content if is_zip else by_content + by_ending), None)


def first_known(names: Iterable[str]) -> str:
    """Return a sentence about the first file whose ending names a format, after a space, or else nothing."""
    return next((f" {name!r} is {found}." for name in names if (found := format_of(name))), "")
