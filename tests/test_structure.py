"""Rules for the shape of the package that import-linter cannot state. The source is parsed, and never imported."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "feedline"
# Each of these files holds all that leans on one other library's internals, so it may use that library's private names.
USES_LIBRARY_INTERNALS = {
    "dropin/patching.py",
    "image/lazy/pillow_internals.py",
    "image/translate/from_torchvision.py",
    "ranks/trainer_meshes.py",
    "runtime/forkserver.py",
    "sources/datasets_internals.py",
    "util/torch_internals.py",
    "stream/redis_internals.py",
}
# These are documented, and have an underscore only so that they cannot clash with a field.
NAMEDTUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# The compiled extension is private to users, but any package may import it.
EXTENSION = "feedline._native"
# Python documents the two functions, in spite of their names.
ALLOWED = {EXTENSION, "os._exit", "sys._getframe"}


@pytest.fixture(scope="module")
def modules():
    found = parse({path.relative_to(PACKAGE).as_posix(): path.read_bytes() for path in PACKAGE.rglob("*.py")})
    assert "loading/loader.py" in found
    return found


def parse(sources):
    return {path: ast.parse(source, path) for path, source in sorted(sources.items())}


def package_of(path):
    return path.partition("/")[0].removesuffix(".py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_members(scope):
    """Yield the names that a module or class defines. Local variables, and attributes set on others, do not count."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
            stores = [part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store)]
            yield from (part.attr for part in stores if isinstance(part, ast.Attribute) and is_self(part.value))
            continue
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        yield from defined_members(node)


def imported_names(node, path):
    """Return the full dotted names that an import statement in the file at `path` names."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    parents = ["feedline", *path.split("/")][: -node.level] if node.level else []
    return [".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names]


def foreign_private_uses(modules, exempt=()):
    defined = defaultdict(NAMEDTUPLE_MEMBERS.copy)
    for path, tree in modules.items():
        defined[package_of(path)].update(defined_members(tree))
    everywhere = set().union(*defined.values())
    found = []
    for path, tree in modules.items():
        package = package_of(path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in imported_names(node, path):
                    root, *parts = name.replace(EXTENSION, "feedline.extension").split(".")
                    if root == "feedline" and any(map(is_private, parts)) and parts[0] != package:
                        found.append(f"{path}:{node.lineno}: {name}")
            elif isinstance(node, ast.Attribute) and is_private(node.attr) and not is_self(node.value):
                is_library_internal = path in exempt and node.attr not in everywhere
                if node.attr not in defined[package] and not is_library_internal and ast.unparse(node) not in ALLOWED:
                    found.append(f"{path}:{node.lineno}: {ast.unparse(node)}")
    return found


def repeated_class_names(modules):
    paths = defaultdict(list)
    for path, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                paths[node.name.lstrip("_")].append(path)
    return {name: found for name, found in paths.items() if len(found) > 1}


def test_no_package_uses_the_private_members_of_another(modules):
    assert modules.keys() >= USES_LIBRARY_INTERNALS
    found = foreign_private_uses(modules, USES_LIBRARY_INTERNALS)
    assert not found, "Give these members plain names, or add a function that does the job:\n" + "\n".join(found)


def test_no_class_name_is_defined_twice(modules):
    found = [f"{name}: {', '.join(paths)}" for name, paths in repeated_class_names(modules).items()]
    assert not found, "A name means one thing in the whole package, so rename these classes:\n" + "\n".join(found)


OWNER = """
_LIMIT = 1
class Loader:
    def __init__(self): self._cursor = 0
    def _begin(self): pass
"""


@pytest.mark.parametrize(
    ("source", "use"),
    [
        ("from feedline.loading.loader import _LIMIT", "feedline.loading.loader._LIMIT"),
        ("from ..loading.loader import _LIMIT as limit", "feedline.loading.loader._LIMIT"),
        ("import feedline.loading._hidden", "feedline.loading._hidden"),
        ("loader._begin()", "loader._begin"),
        ("def skip(self): self.loader._cursor = 1", "self.loader._cursor"),
        ("def show(loader): _cursor = loader._cursor", "loader._cursor"),
    ],
)
def test_a_private_member_is_refused_only_outside_its_package(source, use):
    outside = parse({"loading/loader.py": OWNER, "cli/show.py": source})
    assert foreign_private_uses(outside) == [f"cli/show.py:1: {use}"]
    assert foreign_private_uses(outside, exempt={"cli/show.py"}) == [f"cli/show.py:1: {use}"]
    assert foreign_private_uses(parse({"loading/loader.py": OWNER, "loading/show.py": source})) == []


def test_another_librarys_internals_are_refused_outside_the_named_files():
    modules = parse({"lightning/internals.py": "trainer._loop"})
    assert foreign_private_uses(modules) == ["lightning/internals.py:1: trainer._loop"]
    assert foreign_private_uses(modules, exempt={"lightning/internals.py"}) == []


def test_hooks_namedtuples_and_the_extension_are_allowed():
    source = "from feedline import _native\nself._begin(), cls._begin, super()._begin(), step._replace(), step.__dict__"
    assert foreign_private_uses(parse({"loading/loader.py": OWNER, "config/loaders.py": source})) == []


def test_a_repeated_class_name_is_refused():
    modules = parse({"a.py": "class Run: pass\nclass Step: pass", "b/c.py": "def f():\n    class _Run: pass"})
    assert repeated_class_names(modules) == {"Run": ["a.py", "b/c.py"]}
