"""Decodes a text file that was saved in any Unicode encoding. Legacy code pages are never guessed.

`json.detect_encoding` is undocumented. Only this file uses it, and tests/util/test_text.py fails when it changes.
"""

import io
import json


class NotText(ValueError):
    def __init__(self, encoding: str, line: int) -> None:
        super().__init__(f"this is not {encoding.upper().removesuffix('-SIG')} text; save the file as UTF-8.")
        self.line = line


def decode(data: bytes, errors: str = "strict") -> str:
    """Return the text with every line ending in `\\n`, and without byte order marks or DOS's end-of-file mark."""
    encoding = json.detect_encoding(data)
    try:
        return _read(data, encoding, errors).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        before = _read(error.object[: error.start], encoding, "replace")
        raise NotText(encoding, before.count("\n") + 1) from None


def _read(data: bytes, encoding: str, errors: str) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
