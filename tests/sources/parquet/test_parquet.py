"""`Parquet` gives the rows that the files' writers read, and says what is wrong with other files."""

import datetime
import decimal
import io
import pickle
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.common import augment, picture, rows
from support.documents import numbered_documents
from support.parquet import image_files, jpeg, write_parquet
from torch.utils.data import Subset
from torchvision import transforms as T
from torchvision import tv_tensors

import feedline
from feedline import ConfigError, Loader, Packed, Parquet, SampleError, StateError
from feedline.sources.adapters import reader_for
from feedline.sources.parquet import decoded, places, reading, rows_of
from feedline.sources.text.lengths import lengths_of

FIXED = T.Compose([T.Resize((20, 24)), T.ToTensor()])


def everything(source):
    return [source[index] for index in range(len(source))]


def turned(number):
    exif = Image.Exif()
    exif[0x112] = number % 8 + 1
    return jpeg(number, exif=exif)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def mixed_table(count):
    def some(make):
        return [None if n % 7 == 3 else make(n) for n in range(count)]

    return pa.table(
        {
            "text": some(lambda n: f"rów {n} " * (n % 900)),
            "number": some(lambda n: n - 5),
            "real": pa.array(some(lambda n: n / 4), pa.float32()),
            "flag": some(lambda n: n % 2 == 0),
            "bytes": some(lambda n: bytes([n % 256]) * 3),
            "list": some(lambda n: [None, *range(n % 5)]),
            "pair": pa.array([[n, n + 1] for n in range(count)], pa.list_(pa.int16(), 2)),
            "struct": some(lambda n: {"a": n, "b": [{"c": str(n)}, None]}),
            "struct.a": range(count),
            "map": pa.array(some(lambda n: [("k", n)]), pa.map_(pa.string(), pa.int8() if count < 99 else pa.int32())),
            "kind": pa.array(some(lambda n: "abc"[n % 3])).dictionary_encode(),
            "when": some(lambda n: datetime.datetime(2020, 1, 1) + datetime.timedelta(n)),
            "price": some(lambda n: decimal.Decimal(n) / 100),
            "nothing": pa.nulls(count),
        }
    )


@pytest.mark.parametrize(("compression", "group"), [("none", 7), ("zstd", 10**6), ("snappy", 100)])
def test_pyarrows_files_give_pyarrows_rows(tmp_path, compression, group):
    path = write_parquet(tmp_path / "a.parquet", mixed_table(300), compression=compression, row_group_size=group)
    source = Parquet(path)
    assert everything(source) == pq.read_table(path).to_pylist()
    assert source[-1] == source[299] == pickle.loads(pickle.dumps(source))[299]
    with pytest.raises(IndexError, match="no sample 300"):
        source[300]


def test_a_footer_may_be_longer_than_the_first_read(tmp_path):
    table = pa.table({"n": [1, 2]}).replace_schema_metadata({"note": "x" * 70_000})
    assert everything(Parquet(write_parquet(tmp_path / "a.parquet", table), fields="n")) == [1, 2]


def test_pandas_files_give_pandas_rows(tmp_path):
    frame = pd.DataFrame({"text": ["a", "b", "c"], "n": [1, 2, 3], "kind": pd.Categorical(["x", "y", "x"])})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.astype({"kind": object, "text": object}).to_parquet(tmp_path / "b.parquet")
    assert everything(Parquet(tmp_path)) == 2 * pd.read_parquet(tmp_path / "a.parquet").to_dict("records")


def test_files_of_datasets_give_its_upright_images_and_its_classes(tmp_path):
    features = datasets.Features({"photo": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "dog"])})
    columns = {"photo": [*map(turned, range(8)), png(picture(0, 9, 7))], "kind": [n % 2 for n in range(9)]}
    theirs = datasets.Dataset.from_dict(columns, features)
    theirs.to_parquet(tmp_path / "a.parquet")
    source = Parquet(tmp_path)
    assert (source.classes, source.class_to_idx) == (["cat", "dog"], {"cat": 0, "dog": 1})
    assert source.targets.tolist() == columns["kind"]
    for (image, label), row in zip(everything(source), theirs, strict=True):
        assert np.array_equal(image, row["photo"])
        assert label == row["kind"]
    crop = T.Compose([T.CenterCrop(30), T.ToTensor()])
    loader = Loader(Parquet(tmp_path, crop), 9, num_workers=2)
    assert "In place: 9 of 9" in loader.explain()
    assert "writing straight into the batch" in loader.explain()
    images, labels = next(iter(loader))
    assert torch.equal(images, torch.stack([crop(row["photo"]) for row in theirs]))
    assert labels.tolist() == columns["kind"]


def test_nested_images_arrays_and_paths_are_read_as_datasets_reads_them(tmp_path):
    (tmp_path / "one.jpg").write_bytes(turned(5))
    features = {"image": datasets.Image(), "pages": [datasets.Image()], "grid": datasets.Array2D((2, 2), "int32")}
    columns = {"image": [str(tmp_path / "one.jpg"), None], "pages": [[turned(6)], []], "grid": [[[1, 2], [3, 4]]] * 2}
    theirs = datasets.Dataset.from_dict(columns, datasets.Features(features))
    theirs.to_parquet(tmp_path / "a.parquet")
    first, second = everything(Parquet(tmp_path))
    assert np.array_equal(first["image"], theirs[0]["image"])
    assert np.array_equal(first["pages"][0], theirs[0]["pages"][0])
    assert second == theirs[1]
    (tmp_path / "one.jpg").unlink()
    with pytest.raises(SampleError, match=r"row 0 in .*a\.parquet is only the path"):
        Parquet(tmp_path)[0]


LAYOUTS = {
    "dictionary": ({}, True),
    "dictionary, then plain": ({"dictionary_pagesize_limit": 3000, "write_batch_size": 2, "row_group_size": 99}, True),
    "small pages": ({"use_dictionary": False, "data_page_size": 2000, "write_batch_size": 1}, True),
    "pages of version 1": ({"use_dictionary": False, "data_page_version": "1.0", "write_page_checksum": True}, True),
    "lengths first": ({"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}}, True),
    "shared prefixes": ({"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}}, False),
    "compressed": ({"compression": "gzip"}, False),
}


@pytest.mark.parametrize(("options", "is_placed"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_encoding_gives_the_stored_bytes(tmp_path, monkeypatch, options, is_placed):
    for name in "_BUFFER_BYTES", "_BATCH_BYTES", "_WHOLE_READ_BYTES", "_LARGE_PAGE_BYTES":
        monkeypatch.setattr(reading, name, 1500)  # The small files are then read as huge ones would be.
    monkeypatch.setattr(places, "_KEPT_BYTES", 1500)
    monkeypatch.setattr(decoded, "_PIECE_BYTES", 1500)
    stored = [jpeg(n) for n in range(29)]
    stored[3], stored[8] = stored[1], None
    source = Parquet(image_files(tmp_path, images=stored.__getitem__, **{"compression": "none", **options}))
    assert rows_of(source).index.column("is_placed").tolist() == [is_placed] * 2
    assert [bytes(rows_of(source).image(n).data) for n in range(29) if n != 8] == stored[:8] + stored[9:]
    with pytest.raises(SampleError, match=r"only the path '8\.jpg'"):
        source[8]


def test_images_that_a_dictionary_repeats_are_decoded_and_not_fetched_again(tmp_path):
    source = Parquet(image_files(tmp_path, "none", (20,), lambda n: jpeg(n % 2), row_group_size=20))
    assert not rows_of(source).index.column("is_placed").any()
    assert [bytes(rows_of(source).image(n).data) for n in range(20)] == [jpeg(0), jpeg(1)] * 10


def test_compressed_and_uncompressed_files_give_the_same_batches(tmp_path):
    one, other = (
        [rows(batch) for batch in Loader(Parquet(image_files(tmp_path / kind, kind), augment()), 8, shuffle=True)]
        for kind in ("none", "zstd")
    )
    assert one == other


def test_fields_choose_and_name_the_columns(tmp_path):
    mask = np.eye(32, 40, dtype=np.uint8)
    columns = {"id": [7], "scan": [jpeg(0)], "mask": [png(Image.fromarray(mask))], "text": ["a b"]}
    path = write_parquet(tmp_path / "a.parquet", columns)
    assert Parquet(path)[0] == {name: values[0] for name, values in columns.items()}
    assert Parquet(path, str.split, fields="caption;text")[0] == ["a", "b"]
    assert Parquet(path, fields=("text", "id"))[0] == ("a b", 7)
    assert Parquet(path, fields={"y": "id"}, sample_transform=lambda row: row["y"] + 1)[0] == 8
    sample = Parquet(path, FIXED, images=("scan", "mask"))[0]
    assert sample["scan"].shape == (3, 20, 24)
    assert np.array_equal(sample["mask"], mask)
    assert type(Parquet(path, images=("scan", "mask"), sample_transform=dict)[0]["mask"]) is tv_tensors.Mask
    with pytest.raises(ConfigError, match=r"fields= names 'txt', and .*a\.parquet has the columns \['id'"):
        Parquet(path, fields="txt")
    with pytest.raises(ConfigError, match="images= names 'text', which is string"):
        Parquet(path, images="text")
    with pytest.raises(ConfigError, match="names no columns"):
        Parquet(path, fields=())
    assert not hasattr(Parquet(path), "classes")


def test_a_dict_of_an_image_numbers_and_texts_is_filled_natively(tmp_path):
    columns = {"id": [5, 6], "caption": ["a cat", None], "image": [jpeg(0), jpeg(1)]}
    source = Parquet(write_parquet(tmp_path / "a.parquet", columns), T.ToTensor())
    loader = Loader(source, 2, num_workers=1)
    assert "writing straight into the batch" in loader.explain()
    ours, theirs = next(iter(loader)), torch.utils.data.default_collate(everything(source))
    assert list(ours) == list(columns)
    assert (ours["caption"], rows(ours)) == (theirs["caption"], rows(theirs))


def test_a_transform_that_leaves_a_mask_behind_is_warned_of(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"image": [jpeg(0)], "bbox": [[1, 2, 3, 4]]})
    with pytest.warns(feedline.FeedlineWarning, match="moves the image of each sample and not its bbox"):
        Parquet(path, augment())


def test_a_null_or_bad_image_or_label_is_named_and_can_be_replaced(tmp_path):
    columns = {"image": [jpeg(0), None, b"text", jpeg(3), jpeg(4)], "label": [0, 1, 2, None, 4]}
    source = Parquet(write_parquet(tmp_path / "a.parquet", columns, compression="none"), FIXED)
    for index, message in (1, "'image' of row 1 in"), (2, "Cannot load row 2 in"), (3, "'label' of row 3 in"):
        with pytest.raises(SampleError, match=rf"{message} .*a\.parquet"):
            list(Loader(Subset(source, [index]), 1))
    ((_, labels),) = Loader(source, 5, on_error="replace", max_errors=3)
    assert set(labels.tolist()) == {0, 4}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (lambda data: b"a,b\n1,2\n", "is no Parquet file"),
        (lambda data: data[:-400] + bytes(392) + data[-8:], "is damaged"),
        (lambda data: data[:4] + b"\xff" * 30 + data[34:], "is damaged"),
    ],
)
def test_a_damaged_file_is_named_when_it_is_opened(tmp_path, damage, message):
    path = image_files(tmp_path, "none") / "2.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=rf"2\.parquet {message}"):
        Parquet(tmp_path)


@pytest.mark.slow
def test_no_damaged_byte_of_a_footer_aborts_the_process_or_escapes_as_another_error(tmp_path):
    options = {"compression": "none", "store_schema": False}
    data = write_parquet(tmp_path / "a.parquet", {"image": [b"ab", b"c"], "n": [1, 2]}, **options).read_bytes()
    refusals = []
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        (path := tmp_path / f"{at}.parquet").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            rows_of(Parquet(path)).values(1, lambda file: bytes(file.data))
        except feedline.FeedlineError as error:
            refusals.append(path.name in str(error))
    assert len(refusals) > 50
    assert all(refusals)


def test_a_damaged_page_is_named_when_it_is_read(tmp_path):
    path = image_files(tmp_path, "snappy", write_page_checksum=True) / "2.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:900] + bytes([data[900] ^ 1]) + data[901:])
    source = Parquet(tmp_path, FIXED)
    assert source[0][1] == 0
    with pytest.raises(SampleError, match=r"2\.parquet is damaged"):
        list(Loader(source, 4))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": [1]}, "lacks the column 'b'"),
        ({"a": [1], "b": [2]}, "column 'b' is int64, and that of .* is string"),
        ({"a": [1], "b": ["x"], "c": [1]}, "has a column 'c'"),
    ],
)
def test_another_schema_is_named_unless_the_chosen_columns_agree(tmp_path, other, message):
    write_parquet(tmp_path / "0.parquet", {"b": ["x"], "a": [0]})
    write_parquet(tmp_path / "1.parquet", other)
    assert everything(Parquet(tmp_path, fields="a")) == [0, 1]
    for fields in None, ("a", "b"):
        if fields is None or "c" not in other:
            with pytest.raises(ConfigError, match=rf"1\.parquet has another schema: .*{message}"):
                Parquet(tmp_path, fields=fields)


@pytest.mark.parametrize("nest", [lambda inner: inner, lambda inner: [inner], lambda inner: [{"category": inner}]])
def test_other_class_names_are_another_schema(tmp_path, nest):
    for number, names in enumerate((["cat", "dog"], ["dog", "cat"]), 1):
        features = datasets.Features({"label": nest(datasets.ClassLabel(names=names))})
        datasets.Dataset.from_dict({"label": [nest(0)]}, features).to_parquet(tmp_path / f"{number}.parquet")
    with pytest.raises(ConfigError, match=r"2\.parquet has another schema: .* other class names"):
        Parquet(tmp_path)
    write_parquet(tmp_path / "0.parquet", {"label": [nest(0)]})
    assert len(Parquet(tmp_path / "{0,1}.parquet")) == 2
    with pytest.raises(ConfigError, match=r"[12]\.parquet has another schema: .* class names .*[12]\.parquet"):
        Parquet(tmp_path)


def test_no_rows_and_no_pyarrow_are_clear_errors(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="no rows in 1 Parquet file"):
        Parquet(image_files(tmp_path, "none", (0,)))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r"pip install 'feedline\[parquet\]'"):
        Parquet(tmp_path)


def test_a_state_fits_a_copy_and_no_other_data(tmp_path):
    def loader(name, values):
        return Loader(Parquet(write_parquet(tmp_path / name, {"x": values})), 2, shuffle="blocks")

    state = loader("a.parquet", [1, 2, 3, 4]).state_dict()
    loader("copy.parquet", [1, 2, 3, 4]).load_state_dict(state)
    with pytest.raises(StateError):
        loader("other.parquet", [1, 3, 2, 4]).load_state_dict(state)


def test_packing_and_grouping_take_lengths_from_one_column(tmp_path, monkeypatch):
    documents = [list(map(int, each)) for each in numbered_documents([1 + n * 7 % 16 for n in range(40)])]
    columns = {
        "tokens": documents,
        "mask": [[n % 2 for n in each] for each in documents],
        "text": ["é" * 3, "abcd"] * 20,
    }
    path = write_parquet(tmp_path / "a.parquet", columns, row_group_size=6)
    source = Parquet(path, fields={"input_ids": "tokens", "completion_mask": "mask"})
    in_memory = everything(source)
    monkeypatch.setattr(Parquet, "_finished", None)  # No row may be made to find a length.
    for ours, theirs in (source, in_memory), (Parquet(path, fields="tokens"), documents):
        assert rows(next(iter(Loader(Packed(ours, 16), 99)))) == rows(next(iter(Loader(Packed(theirs, 16), 99))))
    lengths = list(map(len, documents))
    for name, numbers in ("length", lengths), ("input_ids", lengths), ("tokens", lengths), ("text", [3, 4] * 20):
        ours, theirs = (list(Loader(source, 4, True, group_by=each).batch_sampler) for each in (name, numbers))
        assert ours == theirs
    with pytest.raises(ConfigError, match=r"among \['tokens', 'mask', 'text'\]"):
        Loader(source, 4, group_by="size")


def test_a_transform_decides_the_lengths_of_what_it_tokenizes(tmp_path):
    texts = ["a" * (1 + n % 5) for n in range(12)]
    path = write_parquet(tmp_path / "a.parquet", {"text": texts})
    source = Parquet(path, lambda text: text.encode(), fields="text")
    assert Packed(source, 8).stats()["tokens"] == sum(map(len, texts))
    assert (
        lengths_of(reader_for(source))[1] == lengths_of(reader_for(Parquet(path, source.transform, fields="text")))[1]
    )
    assert Packed(Parquet(path, lambda text: 2 * text.encode(), fields="text"), 16).stats()["tokens"] == 66


def test_a_config_builds_it(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": [1, 2], "y": [3, 4]})
    dataset = {"_target_": "feedline.Parquet", "pattern": str(path), "fields": ["y", "x"], "cache_bytes": "1e9"}
    loader = feedline.from_config({"_target_": "feedline.Loader", "dataset": dataset, "batch_size": 2})
    assert [each.tolist() for each in next(iter(loader))] == [[3, 4], [1, 2]]
