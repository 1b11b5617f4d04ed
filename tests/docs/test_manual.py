"""Every Python example in the manual runs, and every link in it leads somewhere."""

import re

import pytest
from support.common import TESTS
from support.docs import examples
from support.shards import write_shards

import feedline

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]
# These pages' examples need more than a folder of images, and are run by the tests of their own topic.
RUN_ELSEWHERE = ["arrays.md", "configs.md", "migrating.md", "smartsim.md", "storage.md", "streams.md"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_examples_run(page, folder, tmp_path, monkeypatch):
    (tmp_path / "imagenet").mkdir()
    for split in ("train", "val"):
        (tmp_path / "imagenet" / split).symlink_to(folder)
    write_shards(tmp_path / "shards")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        exec(example, names)


def test_every_public_name_is_in_the_reference():
    reference = (TESTS.parent / "docs" / "reference.md").read_text()
    assert [name for name in feedline.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
