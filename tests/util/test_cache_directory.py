"""The cache directory, and which files in it are Feedline's."""

import os

import platformdirs
import pytest

from feedline.errors import ConfigError
from feedline.util.cache import LISTING_CACHE, REMOTE_CACHE, SEEK_CACHE, SHARD_CACHE, cache_directory, cache_limit
from feedline.util.files import atomic_write

KEY, SHORT = "0123456789abcdef" * 2, "0123456789abcdef"
# Released versions wrote these names, so they must always be recognised.
FOLDERS = {
    "seek-v1": (SEEK_CACHE, [f"{SHORT}-{SHORT}.pack"], [f"{SHORT}-{SHORT}.pack.tmp"]),
    "listings-v1": (LISTING_CACHE, [f"{KEY}.listing", f"{KEY}.lock"], [f"{KEY}.{SHORT}.tmp"]),
    "tars-v1": (
        SHARD_CACHE,
        [f"{KEY}.pages", f"{KEY}-12.pages", f"{KEY}.lock", f"{KEY}-12.lock", f"{KEY}.shard", f"{SHORT}.manifest"],
        [f".{KEY}.pages.{KEY}", f".{SHORT}.manifest.{KEY}"],
    ),
    "objects-v1": (REMOTE_CACHE, [f"{KEY}-0.page"], []),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_knows_its_files_and_their_drafts_and_nothing_else(name, cache):
    folder, finished, older_drafts = FOLDERS[name]
    assert folder.path() == str(cache / name)
    drafts = list(older_drafts)
    for each in finished:
        with atomic_write(cache / each) as file:
            drafts.append(os.path.basename(file.name))
    strangers = ["", "notes.txt", *(form.format(each) for each in finished + drafts for form in ("x{}", "{}~", "{}\n"))]
    names = finished + drafts + strangers
    assert list(filter(folder.is_file, names)) == finished
    assert list(filter(folder.is_draft, names)) == drafts


def test_the_directory_is_absolute_and_is_not_created(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    default = platformdirs.user_cache_dir("feedline")
    for value, expected in ("here", tmp_path / "here"), ("~/c", tmp_path / "home" / "c"), ("", default):
        monkeypatch.setenv("FEEDLINE_CACHE", value)
        assert cache_directory() == str(expected)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("text", "limit"), [("", 16 * 10**9), ("0", 0), ("-5", 0), ("1234", 1234), ("2.5e3", 2500)])
def test_the_limit_comes_from_the_environment(monkeypatch, text, limit):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", text)
    assert cache_limit() == limit


@pytest.mark.parametrize("text", ["16GB", "nan", "inf"])
def test_a_limit_that_is_no_number_is_explained(monkeypatch, text):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", text)
    with pytest.raises(ConfigError, match=f"FEEDLINE_CACHE_BYTES='{text}' is not a number of bytes; write it like"):
        cache_limit()
