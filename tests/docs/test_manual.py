"""The manual's examples run, its links lead somewhere, and its reference covers the public surface."""

import inspect
import re
from pathlib import Path

import pytest
import typer
from support.arrays import write_mnist
from support.common import TESTS, picture
from support.docs import examples
from support.shards import write_shards

import feedline
from feedline.cli import app

PROJECT = TESTS.parent
DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", *sorted(DOCS.rglob("*.md"))]
# These pages' examples need servers, jobs or other files, so the tests of their own topic run them.
RUN_ELSEWHERE = [
    DOCS / "tutorial.md",
    *(DOCS / "guides" / f"{name}.md" for name in ("configs", "migrating", "object-storage", "smartsim", "streams")),
]
PUBLIC = {name: getattr(feedline, name) for name in feedline.__all__} | {
    f"lightning.{name}": getattr(feedline.lightning, name) for name in ("DataModule", "ImageNetDataModule")
}


def page_id(page):
    return str(page.relative_to(PROJECT))


def prose(page):
    """The page without its code blocks, whose comments would pass for headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def links(page):
    """Each link within the project, as the file that it names and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def assert_exists(target, anchor):
    assert target.exists(), target
    if anchor:
        assert anchor in map(anchor_of, re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)), (target, anchor)


def words_in_code(page, anchor=""):
    """The words that stand in backticks on a page, or in one of its second-level sections."""
    text = prose(page)
    if anchor:
        (text,) = [part for part in text.split("\n## ")[1:] if anchor_of(part.splitlines()[0]) == anchor]
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def source_texts(*folders):
    files = [file for folder in folders for file in sorted((PROJECT / folder).rglob("*"))]
    return {file: file.read_text() for file in files if file.suffix in (".py", ".lua", ".yaml", ".cpp", ".h")}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in RUN_ELSEWHERE], ids=page_id)
def test_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feedline.MNIST, "mirrors", [])
    Path("imagenet").mkdir()
    for split in ("train", "val"):
        Path("imagenet", split).symlink_to(folder)
    Path("pets").mkdir()
    for number, name in enumerate(["cat1", "cat2", "dog1"]):
        picture(number, 48, 40).save(f"pets/{name}.jpg")
    write_shards(tmp_path / "shards")
    write_mnist("mnist")
    names = {}
    for example in examples(page):
        if "transformers" in example:
            pytest.importorskip("transformers", reason="it does not run on the oldest torch")
        exec(example, names)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert_exists(target, anchor)


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(PROJECT / "README.md")}
    assert [page for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_pages_that_the_code_names_exist():
    named = [
        (page_id(file), path, anchor)
        for file, text in source_texts("src", "examples", "benchmarks", "native", "fuzz").items()
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.\w+)(?:#([\w-]+))?", text)
    ]
    assert named
    assert [(file, path) for file, path, _ in named if not (PROJECT / path).exists()] == []
    for _, path, anchor in named:
        assert_exists(PROJECT / path, anchor)


def test_every_public_name_is_in_the_reference():
    index = (DOCS / "reference" / "api.md").read_text()
    assert [name for name in PUBLIC if f"`{name}`" not in index] == []


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.endswith(("Error", "Warning"))])
def test_every_argument_is_where_the_list_of_names_points(name):
    index = (DOCS / "reference" / "api.md").read_text()
    ((page, anchor),) = re.findall(rf"`{name}`[^\]]*\]\(([^)#]+)#?([^)]*)\)", index)
    arguments = set(inspect.signature(PUBLIC[name]).parameters)
    assert arguments - words_in_code(DOCS / "reference" / page, anchor) == set()


def test_every_command_and_option_is_in_the_reference():
    page = DOCS / "reference" / "command-line.md"
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("-")}
        assert flags - words_in_code(page, name) - words_in_code(page, "common-arguments") == set(), name


def test_every_environment_variable_is_in_the_reference():
    variables = set(re.findall(r"\bFEEDLINE_[A-Z_]+", "".join(source_texts("src").values())))
    assert "FEEDLINE_CACHE" in variables
    assert variables - words_in_code(DOCS / "reference" / "environment.md") == set()
