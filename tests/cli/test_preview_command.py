"""`feedline preview`."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import HOSTILE, config, images, target, untouched, vision
from support.common import MEAN, STD
from support.shards import write_shards

import feedline
from feedline.cli.preview import to_picture

pytest_plugins = ["support.commands"]

COLOURS = {"blue": (20, 40, 230), "green": (30, 200, 60), "red": (220, 30, 10)}


@pytest.fixture
def colours(tmp_path):
    for name, colour in COLOURS.items():
        (tmp_path / "colours" / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (40, 30), colour).save(tmp_path / "colours" / name / f"{number}.png")
    return tmp_path / "colours"


def tiles_in(path):
    """The colours of the pictures, in reading order."""
    pixels, found = np.asarray(Image.open(path)), []
    for name, colour in COLOURS.items():
        inside = (pixels == colour).all(axis=2)
        corners = inside[1:, 1:] & ~inside[:-1, 1:] & ~inside[1:, :-1]
        found += [(*place, name) for place in np.argwhere(corners).tolist()]
    return [name for *_, name in sorted(found)]


def test_each_picture_has_its_true_colours_and_its_own_caption(run, colours):
    before = untouched(colours)
    result = run("preview", colours, "-o", "grid.png", "--json")
    assert (result.status, result.json["samples"]) == (0, 6)
    drawn = tiles_in("grid.png")
    assert sorted(drawn) == sorted([*COLOURS] * 2)
    assert result.json["captions"] == [[f"{list(COLOURS).index(name)}: {name}"] for name in drawn]
    assert untouched(colours) == before


def test_a_config_is_drawn_pixel_for_pixel_as_its_loader_gives_it(run, tmp_path, folder):
    dataset = images(
        folder, vision("RandomResizedCrop", size=160), vision("RandomHorizontalFlip"), vision("PILToTensor")
    )
    path = config(tmp_path / "data.json", dataset, shuffle=True, seed=5)
    assert run("preview", path, "-n", 1).status == 0
    with feedline.from_config(path) as loader:
        first = next(iter(loader))[0][0].permute(1, 2, 0).numpy()
    sheet = np.asarray(Image.open("preview.png"))
    assert any(np.array_equal(sheet[top : top + 160, 8:168], first) for top in range(len(sheet) - 160))


def test_mixed_samples_name_both_classes_with_their_shares(run, tmp_path, folder):
    dataset = images(folder, vision("CenterCrop", size=16), vision("ToTensor"))
    mixup = target("feedline.Mixup", num_classes=29, mixup_alpha=50.0)
    captions = run("preview", config(tmp_path / "data.json", dataset, batch_transform=mixup), "-n", 6, "--json").json
    assert len(captions["captions"]) == 6
    shares, names = zip(*(line.split("% ") for line in captions["captions"][0]), strict=True)
    assert (sum(map(int, shares)), sorted(names)) == (100, ["0: 000", "2: 002"])


def test_shards_are_drawn(run, tmp_path):
    write_shards(tmp_path / "shards", (2, 1))
    assert sorted(run("preview", "shards", "-o", "grid.jpg", "--json").json["captions"]) == [["0"], ["1"], ["2"]]
    assert Image.open("grid.jpg").format == "JPEG"


def test_a_bad_file_is_named_harmlessly_and_the_sheet_is_still_drawn(run, colours):
    (colours / "red" / f"{HOSTILE}.jpg").touch()
    (colours / "red").rename(colours / "red猫\x1b")
    result = run("preview", colours)
    assert result.status == 1
    assert "owned" in result.err
    assert "\x1b" not in result.out + result.err
    assert len(tiles_in("preview.png")) == 7


def test_only_an_earlier_preview_is_replaced(run, colours, tmp_path):
    assert [run("preview", colours, "-n", 1).status for _ in range(2)] == [0, 0]
    Image.new("RGB", (2, 2)).save("mine.png")
    result = run("preview", colours, "-o", "mine.png")
    assert (result.status, Image.open("mine.png").size) == (2, (2, 2))
    assert "not an earlier preview" in result.err


@pytest.mark.parametrize(
    ("destination", "words"),
    [("colours/red/new.png", "inside the data"), ("grid.txt", "does not end in"), ("no/grid.png", "does not exist")],
)
def test_a_wrong_destination_is_refused(run, colours, tmp_path, destination, words):
    result = run("preview", colours, "-o", destination)
    assert result.status == 2
    assert words in result.err
    assert not (tmp_path / destination).exists()


def test_samples_that_are_no_images_are_refused(run, tmp_path):
    result = run("preview", config(tmp_path / "data.json", target("support.commands.Vectors")))
    assert result.status == 2
    assert "only images can be drawn" in result.err


def test_values_of_an_unknown_scale_are_stretched():
    assert np.asarray(to_picture(torch.tensor([[[-3.0, -2.0, 2.0]]]), []))[0, :, 0].tolist() == [0, 51, 255]


def test_a_normalisation_is_undone_in_any_floating_type():
    from torchvision.transforms import Normalize

    step = Normalize(MEAN, STD)
    assert to_picture(step(torch.full((3, 1, 1), 0.2)).half(), [step]).getpixel((0, 0)) == (51, 51, 51)
