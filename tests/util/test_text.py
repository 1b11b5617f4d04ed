"""Bytes become text. These tests also pin `json.detect_encoding`, which is undocumented."""

import pytest

from feedline.util.text import NotText, decode

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXT = "file,label\né.jpg,猫\n\n😀.jpg,a\u2028b\x85c\x0c\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("marks", [0, 1, 2])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_gives_the_same_text(encoding, marks, ending):
    for text in TEXT, TEXT.rstrip(), "a", "ab", "\n", "":
        assert decode(("\ufeff" * marks + text.replace("\n", ending)).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_marks_at_the_two_ends_are_dropped(encoding):
    assert decode("a\x1a\r\r\n\ufeffb\r\n\x1a\x1a".encode(encoding)) == "a\x1a\n\n\ufeffb\n"


@pytest.mark.parametrize(
    ("encoding", "bad", "name"),
    [
        ("utf-8", b"\xe9t\xe9", "UTF-8"),
        ("utf-8", b"\xc3", "UTF-8"),
        ("utf-8-sig", b"\xff", "UTF-8"),
        ("utf-16", b"x", "UTF-16"),
        ("utf-16-le", b"\x00\xd8a\x00", "UTF-16-LE"),
        ("utf-16-be", b"\xdc\x00", "UTF-16-BE"),
        ("utf-32", b"\xff\xff\xff\xff", "UTF-32"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [1, 3, 9000])
def test_the_error_names_the_encoding_and_the_line(encoding, bad, name, ending, lines):
    with pytest.raises(NotText, match=rf"^this is not {name} text; save the file as UTF-8\.$") as error:
        decode((f"ab{ending}" * lines).encode(encoding) + bad)
    assert error.value.line == lines + 1


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_legacy_code_page_is_never_guessed_but_its_bytes_can_be_kept(mark):
    data = "café.jpg,thé".encode("cp1252")
    with pytest.raises(NotText):
        decode(mark + data)
    assert decode(mark + data, "surrogateescape").encode(errors="surrogateescape") == data
