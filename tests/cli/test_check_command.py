"""`feedline check`."""

import gzip
import os
import re

import pytest
from PIL import Image
from support.commands import ESCAPED, HOSTILE, config, images, target, untouched, vision
from support.common import picture
from support.shards import jpeg, photo_members, shard_files, write_shards, write_tar
from support.storage_servers import FaultyServer

from feedline.image.extension import native_missing

pytest_plugins = ["support.commands"]


@pytest.fixture
def messy(tmp_path):
    root = tmp_path / "messy"
    for name in "cat", "dog", ".ipynb_checkpoints":
        (root / name).mkdir(parents=True)
    for number, width in enumerate((40, 50, 60)):
        picture(number, width, 30).save(root / "cat" / f"{number}.jpg")
    picture(3, 90, 70).save(root / "cat" / "slow.jpg", progressive=True)
    turned = Image.Exif()
    turned[0x112] = 6
    picture(4, 20, 30).save(root / "dog" / "disguised.JPEG", "PNG", exif=turned)
    (root / "dog" / "cut.jpg").write_bytes(jpeg(0, (200, 200))[:-2000])
    (root / "dog" / "empty.jpg").touch()
    (root / "dog" / "text.png").write_text("not an image")
    (root / "dog" / "notes.txt").touch()
    return root


def vectors(tmp_path, **trouble):
    return config(tmp_path / "data.json", target("support.commands.Vectors", **trouble))


def test_a_sound_folder_passes(run, folder):
    result = run("check", folder)
    assert (result.status, result.err) == (0, "Reading: 29/29\n")
    assert "Classes  29, with 1 sample each\n" in result.out
    assert result.out.endswith("Every sample can be read.\n")


def test_a_messy_folder_is_described_in_full_and_left_alone(run, messy):
    before = untouched(messy)
    result = run("check", messy, "--json")
    report = result.json
    assert (result.status, report["ok"], report["samples"]) == (1, False, 8)
    assert [(each["name"], each["samples"]) for each in report["classes"]] == [("cat", 4), ("dog", 1)]
    assert report["images"]["width"] == {"min": 20, "median": 50, "max": 90}
    assert report["images"]["formats"] == {"JPEG": 3, "progressive JPEG": 1, "PNG": 1}
    assert report["images"]["not_native"]["PNG"] == 1
    assert ("JPEG" in report["images"]["not_native"]) == bool(native_missing())
    assert report["images"]["native"] == 5 - sum(report["images"]["not_native"].values())
    causes = {os.path.basename(each["file"]): each["cause"] for each in report["bad"]}
    assert list(causes) == ["cut.jpg", "empty.jpg", "text.png"]
    for cause, words in zip(causes.values(), ["truncated", "it is empty", "it is no JPEG"], strict=True):
        assert words in cause
    assert sorted(each["reason"][:14] for each in report["odd"]) == ["EXIF orientati", "PNG named .jpe"]
    skipped = sorted(path for each in report["skipped"] for path in each["examples"])
    assert skipped == [str(messy / ".ipynb_checkpoints"), str(messy / "dog" / "notes.txt")]
    assert untouched(messy) == before


def test_the_text_names_every_bad_file(run, messy):
    result = run("check", messy)
    assert re.findall(rf"^{re.escape(str(messy))}/dog/(\S+): ", result.out, re.M) == [
        "cut.jpg",
        "empty.jpg",
        "text.png",
    ]
    assert "imbalance 4.0 to 1" in result.out
    assert result.out.endswith("3 bad samples of 8.\n")
    assert "\x1b" not in result.out + result.err


def test_a_file_that_is_cut_after_it_was_indexed_is_bad(run, tmp_path):
    path = tmp_path / "data" / "a" / "photo.jpg"
    path.parent.mkdir(parents=True)
    path.write_bytes(jpeg(0, (200, 200)))
    assert run("check", "data").status == 0
    os.truncate(path, path.stat().st_size - 300)
    assert run("check", "data").status == 1


@pytest.fixture
def hostile(tmp_path):
    folder = tmp_path / "data" / HOSTILE
    folder.mkdir(parents=True)
    picture(0, 8, 8).save(folder / "good.jpg")
    (folder / f"{HOSTILE}.jpg").touch()
    (folder / f"{HOSTILE}.txt").touch()
    return folder.parent


def test_a_terminal_gets_a_bar_and_no_escapes_from_names(run_on_terminal, hostile):
    status, seen = run_on_terminal("check", hostile)
    assert status == 1
    assert re.search(r"Reading .*━.*2/2", seen)
    assert f"{ESCAPED}.jpg" in seen
    assert f"{ESCAPED}.txt" in seen
    assert not set(re.sub(r"\x1b\[[\d;?]*[mlhKA]", "", seen)) & set("\x1b\x07\x9b\u202e")


def test_json_has_names_as_they_are_and_is_ascii(run, hostile):
    result = run("check", hostile, "--json")
    assert result.json["classes"][0]["name"] == HOSTILE
    assert all(line.isascii() and line.isprintable() for line in result.out.split("\n"))


def test_a_name_that_is_not_utf8_is_shown_by_its_bytes(run, messy):
    try:
        (messy / "cat" / os.fsdecode(b"caf\xe9.jpg")).touch()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert r"caf\xe9.jpg: " in run("check", messy).out


def test_a_flat_folder_is_read_with_its_labels(run, tmp_path):
    (tmp_path / "flat").mkdir()
    for number in range(3):
        (tmp_path / "flat" / f"{number}.jpg").write_bytes(jpeg(number))
    (tmp_path / "labels.csv").write_text("file,label\n0.jpg,cat\n1.jpg,dog\n2.jpg,cat\n")
    assert "add --labels FILE" in run("check", "flat").err
    classes = run("check", "flat", "--labels", "labels.csv", "--json").json["classes"]
    assert [(each["name"], each["samples"]) for each in classes] == [("cat", 2), ("dog", 1)]


def test_the_folder_above_the_splits_gets_a_hint(run, tmp_path):
    for split in "train", "val":
        (tmp_path / "data" / split / "cat").mkdir(parents=True)
        (tmp_path / "data" / split / "cat" / "0.jpg").write_bytes(jpeg(0))
    assert "look like splits" in run("check", "data").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "There is no 'nowhere'"),
        (["."], "is empty"),
        (["none.yaml"], "none.yaml"),
        (["none-*.tar"], "Nothing was found"),
        ([".", "--section", "train"], "--section is for a config"),
        (["a.tar", "--labels", "x.csv"], "--labels is for a folder"),
        ([HOSTILE], r"\x1b]0;owned"),
    ],
)
def test_a_wrong_call_is_one_line_and_status_2(run, arguments, words):
    result = run("check", *arguments, "--json")
    assert (result.status, result.out) == (2, "")
    assert re.fullmatch(rf"Error: .*{re.escape(words)}.*\n", result.err)


def test_a_users_dataset_is_read_past_errors_and_dead_workers(run, tmp_path):
    result = run("check", vectors(tmp_path, raises=2, dies=7, nan=9, prints=True), "--json")
    raised, died = result.json["bad"]
    assert (result.status, raised["index"], raised["cause"], died["index"]) == (1, 2, "KeyError: 'no such row'", 7)
    assert sum(each["samples"] for each in result.json["classes"]) == 10
    assert result.json["odd"] == [{"reason": "NaN or infinity", "count": 1, "examples": ["sample 9"]}]
    assert "chatter" in result.err


def test_samples_that_cannot_be_stacked_fail_the_check(run, tmp_path):
    result = run("check", vectors(tmp_path, longer=11))
    assert result.status == 1
    assert "Samples differ in shape" in result.out


def test_a_label_that_mixup_has_no_room_for_fails_the_check(run, tmp_path, folder):
    dataset = images(folder, vision("CenterCrop", size=8), vision("ToTensor"))
    path = config(tmp_path / "data.json", dataset, batch_transform=target("feedline.Mixup", num_classes=28))
    result = run("check", path)
    assert result.status == 1
    assert "There is a label 28, and Mixup has num_classes=28" in result.out


def test_a_mixture_is_read_in_full_however_little_an_epoch_draws(run, tmp_path, folder, messy):
    steps = vision("CenterCrop", size=8), vision("ToTensor")
    mix = target("feedline.Mix", sources=[images(folder, *steps), images(messy, *steps)], length=4)
    report = run("check", config(tmp_path / "data.json", mix), "--json").json
    assert (report["samples"], len(report["bad"]), report["shapes"]) == (37, 3, {"3x8x8 float32, int": 34})


def test_arrays_are_counted_by_class(run, tmp_path):
    fake = target("feedline.Fake", length=500, shape=[2], num_classes=3, seed=0)
    report = run("check", config(tmp_path / "data.json", fake), "--json").json
    assert report["ok"]
    assert (len(report["classes"]), sum(each["samples"] for each in report["classes"])) == (3, 500)


def test_every_bad_shard_is_named_and_the_others_are_read(run, tmp_path):
    write_shards(tmp_path / "shards", (3, 3, 3))
    os.truncate(tmp_path / "shards" / "000.tar", 3000)
    (tmp_path / "shards" / "002.tar").write_bytes(gzip.compress(b"compressed"))
    write_tar(tmp_path / "shards" / "003.tar", [*photo_members([9]), ("broken.jpg", b"junk"), ("broken.cls", 1)])
    result = run("check", "shards")
    assert result.status == 1
    assert re.search(r"000\.tar: not a sound tar.*\n.*002\.tar: compressed.*\n.*broken.*003\.tar.*: cannot", result.out)
    assert result.out.endswith("2 bad shards, and in the others 1 bad sample of 5.\n")


def test_a_folder_of_compressed_shards_says_how_to_unpack_them(run, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(b"compressed"))
    result = run("check", ".")
    assert result.status == 1
    assert "gzip -dc" in result.out
    assert result.out.endswith("1 bad shard, and no sound one.\n")


def test_shards_without_images_are_read_as_they_are(run, tmp_path):
    write_tar(tmp_path / "text.tar", {"a.txt": "one", "b.txt": "two"})
    report = run("check", "text.tar", "--json").json
    assert (report["ok"], report["samples"], report["images"]) == (True, 2, None)


def test_class_folders_win_over_the_tars_that_they_came_from(run, tmp_path):
    write_tar(tmp_path / "data" / "cat.tar", {"0.jpg": jpeg(0)})
    (tmp_path / "data" / "cat").mkdir()
    (tmp_path / "data" / "cat" / "0.jpg").write_bytes(jpeg(0))
    assert run("check", "data", "--json").json["sources"] == [{"type": "ImageFolder", "samples": 1}]


def test_remote_shards_are_read_and_their_signature_is_not_shown(run):
    with FaultyServer(shard_files((3, 2))) as server:
        result = run("check", server.url + "/{000..001}.tar?signature=secret", "--json")
    assert (result.status, result.json["images"]["count"]) == (0, 5)
    assert "secret" not in result.out + result.err


def test_likely_mistakes_are_warned_of_once(run, tmp_path):
    for name in "bike", "mug":
        (tmp_path / "set/images" / name).mkdir(parents=True)
        Image.new("I;16", (8, 8), 200).save(tmp_path / "set/images" / name / "0.png")
    (tmp_path / "set/images/mug/1.heic").touch()
    listing, darkness = run("check", "set", "--json").json["warnings"]
    assert re.search(r"1\.heic.*only class is 'images'", listing)
    assert "comes out black" in darkness


def test_the_column_of_labels_can_be_named(run, tmp_path):
    (tmp_path / "flat").mkdir()
    (tmp_path / "flat/a.jpg").write_bytes(jpeg(0))
    (tmp_path / "l.csv").write_text("file,kind,colour\na.jpg,cat,red\n")
    for column in "colour", 2:
        report = run("check", "flat", "--labels", "l.csv", "--label-column", column, "--json").json
        assert [each["name"] for each in report["classes"]] == ["red"]
    assert "add --labels" in run("check", "flat", "--label-column", "kind").err


def test_another_format_is_called_by_its_name(run, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.zip").write_bytes(b"PK\3\4")
    for path in "set", "set/a.zip":
        assert "zip archive" in " ".join(run("check", path).err.split())
