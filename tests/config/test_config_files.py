"""Config files as people save them, and what is said about broken ones."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from support.common import method_of, rows
from torchvision import transforms as T

import feedline

YAML = """\
dataset:
  _target_: feedline.ImageFolder
  root: ~/images
  transform:
    _target_: torchvision.transforms.Compose
    transforms:
      - _target_: torchvision.transforms.RandomResizedCrop
        size: 16
        scale: [0.001, 1]
        interpolation: bicubic
      - _target_: torchvision.transforms.ToTensor
      - _target_: torchvision.transforms.Normalize
        mean: [0.5, 0.5, 0.5]
        std: [0.25, 0.25, 0.25]
batch_size: 10
shuffle: true
drop_last: false
seed: 1000
dtype: bfloat16
"""
TOML = """\
batch_size = 10
shuffle = true
seed = 1_000
dtype = "bfloat16"
[dataset]
_target_ = "feedline.ImageFolder"
root = "~/images"
[dataset.transform]
_target_ = "torchvision.transforms.Compose"
transforms = [
  {_target_ = "torchvision.transforms.RandomResizedCrop", size = 16, scale = [1e-3, 1], interpolation = "BICUBIC"},
  {_target_ = "torchvision.transforms.ToTensor"},
  {_target_ = "torchvision.transforms.Normalize", mean = [0.5, 0.5, 0.5], std = [0.25, 0.25, 0.25]},
]
"""
JSON = json.dumps(yaml.safe_load(YAML), indent="\t")
NUMBERS = "batch_size: 4\ndataset:\n  _target_: support.config_targets.Annotated\n"


@pytest.fixture(autouse=True)
def home(folder, tmp_path, monkeypatch):
    (tmp_path / "images").symlink_to(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def load(content, name="c.yaml", section=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return feedline.from_config(name, section)


def assert_is_the_sample(loader):
    crop = T.RandomResizedCrop(16, (0.001, 1), interpolation=T.InterpolationMode.BICUBIC)
    dataset = feedline.ImageFolder("images", T.Compose([crop, T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]))
    with loader, feedline.Loader(dataset, 10, True, seed=1000, dtype=torch.bfloat16) as expected:
        assert method_of(loader) == method_of(expected)
        assert list(map(rows, loader)) == list(map(rows, expected))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("c.yml", YAML), ("c.JSON", JSON), ("c.toml", TOML)], ids=range(3))
def test_every_format_and_encoding_gives_the_same_batches(name, text, encoding):
    assert_is_the_sample(load(text.replace("\n", "\r\n").encode(encoding), name))


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("0.001", "1e-3"),
        ("0.001", "'1e-3'"),
        ("size: 16", 'size: "16"'),
        ("0.25]", '"0.25"]'),
        ("batch_size: 10", "batch_size: '10'"),
        ("batch_size: 10", "batch_size: 010"),
        ("batch_size: 10", "batch_size: 10.0"),
        ("1000", "1e3"),
        ("1000", "1_000"),
        ("true", "Yes"),
        ("false", '"False"'),
        ("false", "0"),
        ("bfloat16", "torch.bfloat16"),
        ("bicubic", "InterpolationMode.BICUBIC"),
        ("dataset:", "---\nnum_workers: None\ndataset:"),
        ("bfloat16\n", "bfloat16\n---\n"),
        ("seed: 1000", "<<: [{seed: 1000, batch_size: 3}, {seed: 1}]"),
        ("\n", "\r"),
    ],
)
def test_other_spellings_mean_the_same(clean, typed):
    assert_is_the_sample(load(YAML.replace(clean, typed)))


@pytest.mark.parametrize("form", [lambda config: config, OmegaConf.create, lambda config: Path("~/c.yaml")])
def test_mappings_and_paths_are_read_too(form):
    config = yaml.safe_load(YAML)
    Path("c.yaml").write_text(YAML)
    assert_is_the_sample(feedline.from_config(form(config)))
    assert config == yaml.safe_load(YAML)


@pytest.mark.parametrize("name", ["007", "no", "1e3", "1.10", "2024-01-02", "12:30"])
def test_text_stays_as_it_was_typed(name):
    assert load(f"{NUMBERS}  name: {name}").dataset.extras["name"] == name


def test_class_names_that_look_like_numbers_stay_names():
    names = [f"{number:03}" for number in reversed(range(29))]
    start = "batch_size: 1\ndataset: {_target_: feedline.ImageFolder, root: images, classes: "
    assert load(start + "[" + ", ".join(names) + "]}").dataset.classes == names
    assert load(start + "{" + ", ".join(f"{name}: {n}" for n, name in enumerate(names)) + "}}").dataset.classes == names


def test_annotations_decide_the_conversion(tmp_path):
    extras = load(NUMBERS + "  path: ~/a\n  rate: '1e-3'\n  other: [1e-3, '7', !!str 8]").dataset.extras
    assert extras == {"name": "", "path": tmp_path / "a", "rate": 0.001, "other": [0.001, "7", "8"]}


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        ("batch_size", "batchsize", r"c.yaml, line 15, at batchsize: .* did you mean 'batch_size'\?"),
        ("scale", "scael", r"line 9, at dataset.transform.transforms\[0\].scael: .*mean 'scale'"),
        ("  root: ~/images\n", "", "line 1, at dataset: ImageFolder needs 'root'"),
        ("~/images", "~", "line 3, at dataset.root: an empty value .* is not text or a path"),
        ("~/images", "nowhere", "line 1, at dataset: .*nowhere"),
        ("ImageFolder", "Imagefolder", "line 2, at dataset._target_: .*mean 'ImageFolder'"),
        ("feedline.Image", "feedlime.Image", "line 2, .*no module 'feedlime'"),
        ("  _target_: feedline", "  target: feedline", "line 1, at dataset: it has no '_target_'"),
        ("    _target_: torch", "    _target: torch", "line 4, at dataset.transform: .*mean '_target_'"),
        ("size: 16", "_partail_: true", "line 8, .*mean '_partial_'"),
        ("batch_size: 10", "batch_size: ten", "line 15, at batch_size: 'ten' is not a whole number"),
        ("batch_size: 10", "batch_size: 2.5", "line 15, .*2.5 is not a whole number"),
        ("batch_size: 10", "batch_size: true", "line 15, .*True is not a whole number"),
        ("batch_size: 10", "batch_size: .inf", "line 15, .*inf is not a whole number"),
        ("batch_size: 10", "batch_size: 0", "line 15, at batch_size: batch_size=0 is too small"),
        ("batch_size: 10", "batch_size: ???", "line 15, .*fill it in"),
        ("1000", "1,000", "line 18, at seed: '1,000' is not a whole number"),
        ("false", "flase", "line 17, at drop_last: 'flase' is not true or false"),
        ("drop_last: false", "pad: maks", "line 17, at pad: .*mean 'mask'"),
        ("0.25]", "a]", r"line 14, .*std\[2\]: 'a' is not a number"),
        ("bicubic", "bicubik", "line 10, .*mean 'bicubic'"),
        ("drop_last: false", "seed: 1", "line 18, at seed: 'seed' is given twice, first on line 17"),
        ("bicubic", "", "line 10, .*an empty value"),
        ("[0.001, 1]", "", "line 9, .*an empty value"),
        ("0.25]", ".nan]", "line 14, .*nan is not a finite number"),
        ("root: ", "root:\xa0", "Line 3 has a no-break space"),
        ("dataset:", "```yaml\ndataset:", "Line 1 has a Markdown fence"),
        ("  root", "\troot", "line 3: .*not tabs"),
        ("1000", "1\x00", "line 18: .*character"),
        ("seed", "---\nseed", "line 19: a second YAML document"),
        ("1000", "!!python/object/apply:os.mkdir [made]", "line 18, at seed: the YAML tag"),
        ("1000", "!!int a", "line 18, .*not a valid int"),
        ("1000", "{{ seed }}", "line 18, .*quote any braces"),
        ("1000", "${sead}", "line 18, at seed: cannot resolve it .*sead"),
        ("1000", "${seed}", "line 18, at seed: cannot resolve it"),
        ("1000", "${oops", "seed"),
        ("~/images", "${dataset}", "cannot resolve it|contains itself"),
        ("dataset:", "defaults: [base, _self_]\ndataset:", "line 1, at defaults: .*Hydra composed"),
    ],
)
def test_an_error_gives_its_place(clean, typed, message):
    with pytest.raises(feedline.ConfigError, match=message):
        load(YAML.replace(clean, typed, 1))
    assert not Path("made").exists()


def laughs():
    levels = (f"a{n}: &a{n} [" + f"*a{n - 1}, " * 9 + "]" for n in range(1, 30))
    return "a0: &a0 {k: 1}\n" + "\n".join(levels)


def doubling(first, form, levels=40):
    lines = (f"a{n}: '{form.replace('N', f'a{n - 1}') * 2}'\n" for n in range(1, levels))
    return f"dataset: ${{a{levels - 1}}}\na0: '{first}'\n" + "".join(lines)


BROKEN = [
    ("c.yaml", doubling("", "${N}"), "interpolations expand"),
    ("c.yaml", doubling("x", "${oc.select:N,y}"), "interpolations expand"),
    ("c.yaml", doubling("x" * 200_000, "${N}", 9), "interpolations expand"),
    ("c.json", JSON.replace("shuffle", "shufle"), r"c.json, line \d\d, at shufle: .*mean 'shuffle'"),
    ("c.json", '{\n"seed": 1,\n"seed": 2}', "line 3, at seed: 'seed' is given twice"),
    ("c.json", '{\n"seed": 1 "a"}', "line 2: this is not valid JSON"),
    ("c.json", "[" * 100_000, "levels deep"),
    ("c.json", "[1]", "not a loader's config"),
    ("c.toml", TOML.replace("root", "rot"), "c.toml, at dataset.rot: .*mean 'root'"),
    ("c.toml", "seed = 1\nseed = 2\n", "not valid TOML.*line 2"),
    ("c.toml", "a" + ".a" * 200 + " = 1", "levels deep"),
    ("c.yaml", "# nothing\n", "is empty"),
    ("c.yaml", "\n# caf\xe9".encode("cp1252"), "line 2: .*save the file as UTF-8"),
    ("c.yaml", "[" * 1000, "levels deep"),
    ("c.yaml", "a: &a [*a]", "contains itself"),
    ("c.yaml", "a: &a {<<: *a}", "contains itself"),
    ("c.yaml", laughs(), "expand to more than"),
    ("c.yaml", laughs().replace("[", "{<<: [").replace("]", "]}"), "expand to more than"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_broken_files_are_refused(name, content, message):
    with pytest.raises(feedline.ConfigError, match=message):
        load(content, name)


def test_other_things_are_refused():
    endless = {}
    endless["a"] = endless
    for source, message in [
        ("absent.yaml", "absent.yaml: cannot read it"),
        ("images", "images: cannot read it"),
        ([1], "A list is not a config"),
        (endless, "contains itself"),
        (yaml.safe_load(laughs()), "expand to more than"),
    ]:
        with pytest.raises(feedline.ConfigError, match=message):
            feedline.from_config(source)


SECTIONS = """\
defaults: [{model: resnet}, _self_]
run: {size: 3, out: "${hydra:runtime.output_dir}"}
numbers: {_target_: support.config_targets.Annotated, name: '${oc.env:SPLIT}-\\${x}'}
data:
  train: {dataset: "${numbers}", batch_size: "${run.size}", seed: "${.batch_size}"}
"""


def test_a_section_is_resolved_within_the_whole(monkeypatch):
    monkeypatch.setenv("SPLIT", "val")
    whole = OmegaConf.create(SECTIONS)
    for loader in load(SECTIONS, section="data.train"), feedline.from_config(whole.data, "train"):
        assert (loader.batch_size, loader.state_dict()["seed"], loader.dataset.extras["name"]) == (3, 3, "val-${x}")
    with pytest.raises(feedline.ConfigError, match=r"line 4, at data: there is no section 'trian'.*mean 'train'"):
        load(SECTIONS, section="data.trian")
    with pytest.raises(feedline.ConfigError, match=r"pass section='data\.train'"):
        load(SECTIONS, section="data")


def test_without_omegaconf_an_interpolation_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    assert load(NUMBERS).batch_size == 4
    with pytest.raises(feedline.ConfigError, match=r"line 4, at dataset\.name: .*pip install omegaconf"):
        load(NUMBERS + "  name: ${batch_size}")


def test_many_plain_interpolations_are_within_the_limit(monkeypatch):
    monkeypatch.setattr("feedline.config.omegaconf_internals._SPARE_STEPS", 5)
    text = "seed: 3\nbatch_size: 50\ndataset: {_target_: feedline.Arrays, _args_: [[" + "'${seed}', " * 50 + "]]}"
    assert next(iter(load(text))).tolist() == [3] * 50


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"PK\3\4\x14\0\xff", "a zip archive; pass a YAML"), (b"version https://git-lfs.github.com", "git lfs pull")],
)
def test_a_file_that_is_no_config_is_called_by_its_name(tmp_path, contents, message):
    (tmp_path / "run.yaml").write_bytes(contents)
    with pytest.raises(feedline.ConfigError, match=message):
        feedline.from_config(tmp_path / "run.yaml")
