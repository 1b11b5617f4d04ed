"""Decodes a text file, however it was saved."""

import codecs

# UTF-32's first: one of them starts with one of UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class NotText(ValueError):
    def __init__(self, encoding: str, line: int) -> None:
        super().__init__(f"this is not {encoding.upper()} text; save the file as UTF-8.")
        self.line = line


def decode(data: bytes, errors: str = "strict") -> str:
    """The text, without a byte order mark and with every line ending in `\\n`."""
    unmarked = "utf-16-be" if data[:1] == b"\0" else "utf-16-le" if data[1:2] == b"\0" else "utf-8"
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), unmarked)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        before = _with_plain_endings(data[: error.start].decode(encoding, "replace"))
        raise NotText(encoding, before.count("\n") + 1) from None
    return _with_plain_endings(text.lstrip("\ufeff")).rstrip("\x1a")


def _with_plain_endings(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
