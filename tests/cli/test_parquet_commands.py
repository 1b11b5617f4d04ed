"""`check`, `preview`, `bench` and `index` take Parquet files."""

import pytest
from support.commands import config, plain_environment, run, target  # noqa: F401
from support.parquet import image_files, jpeg, write_parquet

# ruff: noqa: F811


@pytest.fixture
def photos(tmp_path):
    return image_files(tmp_path / "photos", "none", (4, 0, 3), lambda n: jpeg(n, 320, 320))


@pytest.fixture
def text(tmp_path):
    return write_parquet(tmp_path / "text" / "a.parquet", {"input_ids": [[1, 2, 3], [4]], "note": ["[red]x", None]})


def test_check_reads_every_row_and_lists_bad_files_and_rows(run, photos, text):
    assert run("check", text, "--json").json["samples"] == 2
    image_files(photos, "zstd", (4,), lambda n: b"text" if n == 2 else jpeg(n))
    (photos / "3.parquet").write_bytes(text.read_bytes())
    (photos / "4.parquet").write_bytes(text.read_bytes()[:-9])
    result = run("check", photos, "--json")
    assert (result.status, result.json["samples"]) == (1, 7)
    found = str(result.json["bad"])
    assert len(result.json["bad"]) == 3
    assert all(each in found for each in ("another schema", "cut short", f"row 2 in {photos}/0.parquet"))


def test_preview_draws_images_and_prints_other_rows(run, photos, text, tmp_path):
    captions = run("preview", photos / "*.parquet", "-o", tmp_path / "a.png", "--json").json["captions"]
    assert sorted(captions) == [[str(n)] for n in range(7)]
    captions = run("preview", text.parent, "-o", tmp_path / "b.png", "--json").json["captions"]
    assert ["3 tokens, 100% targets", "1 2 3", "note: '[red]x'"] in captions


def test_index_records_places_and_seek_points(run, photos, tmp_path):
    (report,) = run("index", photos, "--again", "--json").json["indexed"]
    assert (report["kind"], report["samples"], report["seek_points"]) == ("parquet", 7, 7)
    configured = config(tmp_path / "c.yaml", target("feedline.Parquet", pattern=str(photos), fields="label"))
    assert "Columns: label." in run("index", configured).out
    (photos / "1.parquet").write_bytes(b"")
    assert run("index", photos).status == 1


@pytest.mark.slow
def test_bench_measures_images_and_other_rows(run, photos, text):
    for path in photos, text:
        assert run("bench", path, "--seconds", "1", "--json").status == 0
