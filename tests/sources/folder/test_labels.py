"""Label files as people save them: each reads like the clean one, or gets a message with its cause and line."""

import csv
import io
import os
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.folders import touch
from torchvision import transforms as T

from feedline import ConfigError, FeedlineWarning, ImageFolder, Loader

CLEAN = "file,label\nb 2.jpg,sea lion\na.jpg,crème\né.PNG,crème\nd.jpg,cat\n"
EXPECTED = {"a.jpg": "crème", "b 2.jpg": "sea lion", "d.jpg": "cat", "é.PNG": "crème"}
ROWS = CLEAN.partition("\n")[2]
STEMS = CLEAN.replace(".jpg", "").replace(".PNG", "")


@pytest.fixture(autouse=True)
def val(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch("val", *EXPECTED)
    touch("ids", "0.png", "1.png", "2.png")


def load(content, root="val", **options):
    Path("l.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return ImageFolder(root, labels="l.csv", **options)


def named(source):
    return {os.path.relpath(path, source.root): source.classes[label] for path, label in source.samples}


def each_row(form, text=CLEAN):
    return "".join(form.format(*line.split(",")) + "\n" for line in text.splitlines())


SAVED = {
    "clean": CLEAN,
    **{f"separator {each!r}": CLEAN.replace(",", each) for each in ["\t", ";", "|", ":", ": ", " , "]},
    **{each: CLEAN.encode(each) for each in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]},
    "spaces": each_row('{}   "{}"'),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "quotes": each_row('"{}","{}"'),
    "single quotes": each_row("'{}','{}'"),
    "curly quotes": each_row("“{}”,“{}”"),
    "upper-case header": "FILE,LABEL\n" + ROWS,
    "header of words": "Image Name,Class Name\n" + ROWS,
    "header in German": "Datei,Tierart\n" + ROWS,
    "header as a comment": "# file,label\n" + ROWS,
    "no header": ROWS,
    "title": "Validation set, version 2\n\n" + CLEAN,
    "padded title": "Validation set,\n,\n" + CLEAN,
    "title and no header": "Validation set\n" + ROWS,
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,\n  \n"),
    "empty columns": each_row(",{},{},,"),
    "comments": CLEAN.replace("d.jpg", "# gone.jpg,dog\nd.jpg"),
    "fence": f"```csv\n{CLEAN}```\n",
    "two files joined": "\ufeff" + CLEAN.replace("d.jpg", "\ufefffile,label\nd.jpg"),
    "label first": each_row("{1},{0}"),
    "label first, no header, no endings": each_row("{1},{0}", STEMS.partition("\n")[2]),
    "more columns": "width,file,label,note\n" + each_row('3,{},{},"two\nlines"', ROWS),
    "pandas' index": ",file,breed\n" + each_row("7,{},{}", ROWS),
    "no endings": STEMS,
    "no endings, no header": STEMS.partition("\n")[2],
    "dot": each_row("./{},{}", ROWS),
    "the root's name": each_row("val/{},{}", ROWS),
    "Windows paths": each_row("C:\\data\\val\\{},{}", ROWS),
    "macOS's accents": unicodedata.normalize("NFD", CLEAN),
    "macOS's accents once": CLEAN.replace("è", "e\u0300", 1),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_like_the_clean_one(form):
    source = load(SAVED[form])
    assert list(named(source).items()) == list(EXPECTED.items())
    assert source.class_to_idx == {"cat": 0, "crème": 1, "sea lion": 2}


REFUSED = [
    (CLEAN.replace("a.jpg", "gone.jpg"), "line 3: 'gone.jpg' is not a file in 'val'"),
    (ROWS.replace("b 2.jpg", "gone.jpg"), "line 1: 'gone.jpg' is not a file"),
    (STEMS.replace("b 2", "gone"), "line 2: 'gone' is not a file"),
    (STEMS.replace("b 2", "#REF!"), "line 2: '#REF!' is not a file"),
    (CLEAN.replace("a.jpg", "A.JPG"), r"line 3: .*did you mean 'a.jpg'\?"),
    (CLEAN.replace("a.jpg", "train/a.jpg"), "line 3: 'train/a.jpg' is not a file"),
    (CLEAN + "._a.jpg,cat\n", "line 6: .*hidden files"),
    (CLEAN + "a,cat\n", "line 6: 'a' already has the label 'crème' on line 3"),
    (CLEAN.replace(",cat", ","), "line 5: 'd.jpg' lacks a label"),
    ("b 2,\na,cat\nd,cat\né,cat", "line 1: 'b 2' lacks a label"),
    (CLEAN.replace("d.jpg", ""), "line 5: .* lacks a name"),
    (CLEAN.replace("cat", "cat, big"), "line 5: .* 3 values, not 2; put quotes"),
    (ROWS.replace("cat", "cat, big"), "line 4: .* 3 values, not 2; put quotes"),
    (CLEAN.replace("sea", '"sea'), "line 2: a quote is misplaced or not closed"),
    (CLEAN.replace("cat", "N/A"), "line 5: .*marks a missing value"),
    (CLEAN.replace("cat", "cat\0"), "line 5: a zero byte"),
    (CLEAN.encode("cp1252"), "line 4: .*save the label file as UTF-8"),
    (CLEAN.encode().replace("è".encode(), b"\xe8"), "line 3: .*save the file as UTF-8"),
    (CLEAN.replace("\n", "\r").encode("utf-16")[:-3], "line 5: this is not UTF-16"),
    *((CLEAN.replace("cat", each), "line 5: .*spelling of 'crème'") for each in ["Crème", "crème.", "**ｃrème**"]),
    ("file,kind,colour\n" + each_row("{},{},red", ROWS), "line 2: the label could be any of 'kind', 'colour'"),
    ("file,label,label\n" + each_row("{},{},red", ROWS), "line 2: .* as in label_column=1"),
    ("a 0\nd 1\né -1", "line 3: the label '-1' of 'é' is not a whole number"),
    ("a 0\nd 1\né 1.5", "line 3: .*not a whole number"),
    *((CLEAN.replace("cat", each), "line 5: .*marks a missing value") for each in ["#NAME?", "#DIV/0!", "?", "-1"]),
    (ROWS.replace("a.jpg,crème", "a.jpg,crème # checked"), "line 2: .*spelling of 'crème' on line 3"),
    (CLEAN.replace("cat", "sea_lion"), "line 5: .*spelling of 'sea lion' on line 2"),
    *(
        (f"a,{form.format(2)}\nd,{form.format(10)}", "line 1: .*not a whole number")
        for form in ["tensor({})", "np.int64({})", "[{}]", '="{}"', "'{}", "{} # checked", "{}|3"]
    ),
    ("a.jpg 2,seen\nd.jpg 10,seen", "line 1: .*not a whole number"),
    (each_row('"{},{}"'), "line 2: the whole row .* is in quotes"),
    ("file,kind,predicted_label\n" + each_row("{},{},cat", ROWS), "line 2: the label could be any of 'kind'"),
    ("a 0\nd 1\né O", "line 3: .*not a whole number"),
    ("a;0\nd;1\né;1.200", "line 3: .*not a whole number"),
    ("a 0\nd 20240101", "line 2: .*is over 1,000,000"),
    ("490\n361\n171\n", "line 2: '361' stands alone.*LOC_val_solution.csv"),
    (each_row("{}"), "line 2: 'b 2.jpg' lacks a label"),
    ("x.jpg,0\ny.jpg,1\n", "line 2: no row, such as 'y.jpg', '1', names a file in 'val'"),
    ("file,label\n", "line 1: no row follows the header"),
    ('{"a.jpg": 0}', "line 1: this is JSON"),
    (b"PK\3\4\x14\0\6\0", "line 1: .*workbook"),
    ("\n", "it is empty"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_any_other_file_gets_its_cause_and_line(content, message):
    with pytest.raises(ConfigError, match=rf"^l\.csv(, |: ){message}"):
        load(content)


@pytest.mark.parametrize(
    "content",
    [
        "0 2\n1 0\n2 0",
        "id,label\n2,0\n0,2\n1,0",
        "label,id\n2,0\n0,1\n0,2",
        ",id,label\n0,2,0\n1,1,0\n2,0,2",
        "id,label\n0.0,2.0\n1.0,0.0\n2.0,0.0",
        "2,0.png\n0,1.png\n00,2.png",
    ],
)
def test_numbers_are_the_labels_themselves_even_where_files_are_named_by_number(content):
    source = load(content, "ids")
    assert (source.targets, source.classes) == ([2, 0, 0], ["0", "1", "2"])


def test_a_column_of_labels_is_not_taken_for_the_names_of_other_files():
    for content in "x,0\ny,1\nz,2", "id,label\nx,0\ny,1\nz,2":
        with pytest.raises(ConfigError, match="'x' is not a file in 'ids'"):
            load(content, "ids")
    with pytest.raises(ConfigError, match="line 2: columns 1 and 2 could each name the files"):
        load("a,b,label\n0,1,x\n1,2,y\n2,0,z", "ids")


def test_a_header_is_not_a_row_even_if_it_names_a_file():
    assert named(load("image,label\nimage,A\nid,a", touch("odd", "image.jpg", "id.jpg"))) == {
        "id.jpg": "a",
        "image.jpg": "A",
    }


@pytest.mark.parametrize(
    "content",
    [
        "ImageId,PredictionString\nv_2,n00000007 1 2 3 4 n00000007 5 6 7 8 \nv_1,n00000009 1 2 3 4 \n",
        "v_1.JPEG\tn00000009\t0\t32\t44\t62\nv_2.JPEG\tn00000007\t52\t55\t57\t59\n",
        "v_1.JPEG 2\nv_2.JPEG 1\n",
    ],
    ids=["Kaggle", "Tiny ImageNet", "Caffe"],
)
def test_imagenets_validation_set_gets_the_labels_of_training(content):
    train = ImageFolder(touch("train", "n00000001/a.JPEG", "n00000007/a.JPEG", "n00000009/a.JPEG"))
    assert load(content, touch("flat", "v_1.JPEG", "v_2.JPEG"), classes=train.classes).targets == [2, 1]


def test_classes_fix_the_labels_and_an_unknown_one_is_refused():
    assert load(CLEAN, classes=["sea lion", "dog", "cre\u0300me", "cat"]).targets == [2, 0, 3, 2]
    assert load("0 10\n1 2\n2 2.0", "ids", classes=["1", "10", "2"]).targets == [1, 2, 2]
    assert load("0 CO\n1 Co\n2 Co", "ids", classes=["Co", "CO"]).targets == [1, 0, 0]
    with pytest.raises(ConfigError, match=r"line 2: the label 'sea lion' of 'b 2\.jpg' is not in classes="):
        load(CLEAN, classes=["cat", "crème"])
    with pytest.raises(ConfigError, match="line 3: the label '2' of '2' is not in classes="):
        load("0 1\n1 1\n2 2", "ids", classes=["cat", "dog"])


def test_names_reach_into_folders_and_must_fit_one_file():
    touch("deep", "x/1.jpg", "y/1.jpg", "y/z/2.gif", os.fsdecode(b"\xff.jpg"))
    source = load(b"x\\1.jpg,p\ny/1,q\n2,r\n\xff.jpg,s", "deep")
    assert named(source) == {os.fsdecode(b"\xff.jpg"): "s", "x/1.jpg": "p", "y/1.jpg": "q", "y/z/2.gif": "r"}
    with pytest.raises(ConfigError, match=r"line 1: '1\.jpg' fits 'x/1\.jpg', 'y/1\.jpg'"):
        load("1.jpg,p", "deep")


def test_images_without_a_label_are_reported():
    with pytest.warns(FeedlineWarning, match=r"gives no label: 'd\.jpg'"):
        source = load(CLEAN.replace("d.jpg,cat", ""))
    assert (len(source), list(source._skipped)) == (3, [("d.jpg", "no label")])


def test_a_mapping_labels_like_a_file():
    assert named(ImageFolder("val", labels=EXPECTED)) == EXPECTED
    assert ImageFolder("ids", labels={"0": np.int64(4), Path("1.png"): 0, "2": 1}).targets == [4, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "is empty"),
        ({"a": 0.5}, "a class name or a whole number"),
        ([0, 1], "pass a path, or a mapping"),
        ("absent.csv", "absent.csv: cannot read it"),
        ("val", "val: cannot read it"),
        ("a.jpg", "did you mean 'val/a.jpg'"),
    ],
)
def test_other_things_are_refused(labels, message):
    with pytest.raises(ConfigError, match=message):
        ImageFolder("val", labels=labels)


def test_batches_carry_the_files_labels(folder):
    content = "".join(f"{number:03}/image.jpg {100 - number}\n" for number in reversed(range(29)))
    source = load(content, folder, transform=T.Compose([T.CenterCrop(8), T.PILToTensor()]))
    assert next(iter(Loader(source, 29)))[1].tolist() == list(range(100, 71, -1))


@settings(max_examples=60)
@given(
    labels=st.lists(st.text('ab ,;|:\t"é', max_size=6).map("x{}y".format), min_size=4, max_size=4),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_header=st.booleans(),
)
def test_what_pythons_csv_writes_is_read_back(labels, separator, quoting, has_header):
    text, expected = io.StringIO(), dict(zip(EXPECTED, labels, strict=True))
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("id", "y")] * has_header + [*expected.items()])
    assert named(load(text.getvalue(), classes=sorted(set(labels)))) == expected


@pytest.mark.parametrize("names", [("+", "-", "x"), ("0-9", "10-19", "60+"), ("Part #1", "Part #2", "Part #3")])
def test_signs_and_ranges_are_classes(names):
    expected = dict(zip(["0.png", "1.png", "2.png"], names, strict=True))
    assert named(load("".join(f"{file},{name}\n" for file, name in expected.items()), "ids")) == expected


@pytest.mark.parametrize("heading", ["photo", "image_no"])
def test_a_row_id_does_not_pass_for_the_number_of_the_image(heading):
    with pytest.raises(ConfigError, match="columns 1 and 2 could each name the files"):
        load(f"id,{heading},label\n0,2,cat\n1,0,dog\n2,1,fox\n", "ids")


# The column of labels


def table(header, form):
    """Write six images, and a row for each. `form` gets the file, its number, and that modulo 2 and 3."""
    touch("six", *(f"p{n}.jpg" for n in range(6)))
    return "\n".join([header, *(form.format(f"p{n}.jpg", n, n % 2, n % 3) for n in range(6))])


@pytest.mark.parametrize(
    ("header", "form", "column", "doubt"),
    [
        ("file,breed,has_label", "{0},{3},{2}", "breed", "heading does not suggest"),
        ("file,species,superclass", "{0},{3},{2}", "Species", "only a part of its heading"),
        ("# the label list", "{0} {2} {3}", 2, "may be no header"),
        ("file,kind,colour", "{0},{2},{3}", -1, None),
        ("Animals, class, made by hand, 2024", "{0},{2},{3}", "2", "may be no header"),
        ("file,cat,label", "{0},{3},1", 1, "the same label"),
    ],
)
def test_a_doubtful_column_is_warned_of_or_refused_until_it_is_named(header, form, column, doubt):
    with pytest.warns(FeedlineWarning, match=f"{doubt}.*label_column=") if doubt else pytest.raises(ConfigError):
        load(table(header, form), "six")
    assert load(table(header, form), "six", label_column=column).targets == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("header", "form", "message"),
    [
        ("file_name,text", "{0},a photo of {2}", "heading does not suggest"),
        ("file,what", "{0},thing {1}", "a value of its own"),
        ("file,labels", "{0},Edema{2}|Mass{3}", "several labels"),
        ("file,labels", "{0},\"['a{2}', 'b']\"", "several labels"),
    ],
)
def test_values_that_are_no_classes_are_warned_of(header, form, message):
    with pytest.warns(FeedlineWarning, match=message):
        source = load(table(header, form), "six")
    assert load(table(header, form), "six", classes=source.classes).targets == source.targets


def test_tags_with_spaces_are_told_from_names_with_spaces():
    with pytest.warns(FeedlineWarning, match="'scab rust' in labels= looks like several"):
        ImageFolder("ids", labels={"0": "scab", "1": "rust", "2": "scab rust"})
    ImageFolder("ids", labels={"0": "lion", "1": "sea lion", "2": "sea snake"})


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("image_id class_id super_class_id path", None),
        ("image_id label group path", "{1} {3} 1 {0}"),
        ("image_id label group path", "{1} {3} 1 /data/six/{0}"),
        ("file,true_label,pred_label,width", "{0},{3},{2},9"),
        ("# file label width", "{0} {3} 9"),
        ("Datei,label,Breite", "{0},{3},9"),
    ],
)
def test_a_plain_heading_needs_no_word_and_explain_shows_the_choice(header, form):
    options = {} if form else {"label_column": "class_id"}
    source = load(table(header, form or "{1} {3} 1 {0}"), "six", **options)
    assert source.targets == [0, 1, 2, 0, 1, 2]
    assert "Labels: from column 1 ('" in Loader(source, 2, num_workers=0).explain()


@pytest.mark.parametrize("form", ["{0} {1} 7", "7 {1} {0}", "7 {0} {1}"])
def test_a_name_with_spaces_may_stand_in_any_column(form):
    touch("gaps", "b 2.jpg", "2.jpg", "x y/c  d.jpg")
    content = "\n".join(form.format(*row) for row in [("b 2.jpg", 4), ("2.jpg", 5), ("x y/c  d.jpg", 6)])
    assert load(content, "gaps", label_column=form.split().index("{1}")).targets == [5, 4, 6]


def test_a_frame_of_labels_is_refused_by_its_type():
    frame = pd.DataFrame(EXPECTED.items(), columns=["file", "label"])
    with pytest.raises(ConfigError, match=r"labels= is a DataFrame; .*dict\(zip"):
        ImageFolder("val", labels=frame)
    assert named(ImageFolder("val", labels=dict(zip(frame.file, frame.label, strict=True)))) == EXPECTED


def test_a_named_column_is_never_taken_for_the_names():
    assert load("2,0\n0,1\n1,2", "ids", label_column=0).targets == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (CLEAN, "kind", "no column 'kind'.*'file', 'label'"),
        (ROWS, 2, "no column 2.*from 0 to 1"),
        (CLEAN, "file", "column of the files' names"),
        (CLEAN, True, "label_column=True"),
        ("file,y,y\na,1,2", "y", "several columns are headed 'y'"),
        (b"MATLAB 5.0\0", None, "a MATLAB file"),
    ],
)
def test_a_column_that_is_not_there_is_refused(content, column, message):
    with pytest.raises(ConfigError, match=message):
        load(content, label_column=column)
    with pytest.raises(ConfigError, match="needs a label file"):
        ImageFolder("val", labels=EXPECTED, label_column=1)
