"""Labels images by the folders that they lie in, and warns of a tree that is probably not what was meant."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from feedline.errors import ConfigError
from feedline.sources.folder.columns import SPLIT
from feedline.sources.folder.file_names import composed
from feedline.sources.folder.labels import Labelled, photos_with_other_endings
from feedline.sources.folder.listing import Listing, Skipped, some
from feedline.sources.folder.scan import Tree, has_image_ending, is_hidden, unpacked
from feedline.sources.images import IMAGE_ENDINGS
from feedline.util.formats import first_known

# At most this many hidden folders are searched, since one may hold a file server's snapshots of everything.
_MOST_PEEKS = 300
_NOT_A_CLASS = re.compile(r"(jpeg)?images?|imgs?|masks?|labels|annotations", re.IGNORECASE)


def label_by_folder(root: str, tree: Tree, classes: Mapping[str, int] | None) -> Labelled:
    """Label images by the folder that they lie in, and warn where the result differs from torchvision's."""
    top = tree.directories[""]
    folders = [name for name in top.folders if not is_hidden(name)]
    class_to_idx = {name: label for label, name in enumerate(folders)} if classes is None else dict(classes)
    by_name = {composed(name): label for name, label in class_to_idx.items()}
    if unknown := [name for name in folders if composed(name) not in by_name]:
        raise ConfigError(f"{root!r} has folders that classes= lacks: {some(unknown)}; add them to classes=.")
    filled = [(path, path.partition(os.sep)[0], d.images) for path, d in tree.directories.items() if path and d.images]
    skipped = Skipped.of(tree)
    skipped.add_all("", unpacked(top.images), "outside the class folders")
    if not filled:
        raise ConfigError(
            f"{root!r} has no images in class folders; lay them out as <root>/<class>/<image>, each ending in one of "
            f"{' '.join(IMAGE_ENDINGS)}, or pass labels=FILE."
            + (f" Skipped: {skipped.describe()}." if skipped else "")
            + first_known(path for path, _ in skipped)
        )
    empty = sorted(set(folders) - {name for _, name, _ in filled})
    skipped.add_all("", empty, "class folder without images")
    labels = {name: class_to_idx.get(name, by_name[composed(name)]) for name in folders}
    listing = Listing.of_folders(root, [(path, images, labels[name]) for path, name, images in filled])
    warnings = _torchvisions_extra_samples(root, tree, classes is None)
    if photos := [path for path in photos_with_other_endings(tree) if os.sep in path]:
        warnings.append(
            f"Skipped images for their endings, as torchvision does: {some(photos)}; convert them to JPEG or PNG, or "
            "name them in labels=."
        )
    if classes is None:
        warnings += _unlikely_classes(tree, [path for path, _, _ in filled])
        if twins := [name for name, count in Counter(map(composed, folders)).items() if count > 1]:
            warnings.append(
                f"Two folders are called {some(twins)}, with their accents stored differently, and are two classes; "
                "merge them, or pass classes=."
            )
        if shifting := [name for name in top.folders if is_hidden(name) and name < folders[-1]]:
            warnings.append(
                f"Skipped the hidden folders {some(shifting)}. torchvision counts them as classes, so its labels "
                "differ from these; pass classes= to fix the labels yourself."
            )
        if empty:
            warnings.append(
                f"The class folders {some(empty)} have no images. They keep their labels, where torchvision refuses "
                "them; pass classes= if that is meant."
            )
        if broken := [n for n, to in top.links.items() if to == "nothing" and not is_hidden(n)]:
            warnings.append(
                f"The links {some(broken)} lead nowhere. If they are classes, later labels have shifted; mend them, "
                "or pass classes=."
            )
    return Labelled(listing, class_to_idx, skipped, warnings)


def _unlikely_classes(tree: Tree, filled: list[str]) -> list[str]:
    """Return a warning if the folders with images seem to be no classes. One plain folder is usual without labels."""
    names = sorted({path.partition(os.sep)[0] for path in filled})
    tables = [name for name in unpacked(tree.directories[""].others) if name.lower().endswith((".csv", ".tsv"))]
    if len(names) == 1 and (len(filled) > 1 or tables or _NOT_A_CLASS.fullmatch(names[0]) or SPLIT.fullmatch(names[0])):
        deeper = f"name {os.path.commonpath(filled)!r} as the root" if len(filled) > 1 else "pass labels=FILE"
        return [
            f"The only class is {names[0]!r}, so every image has the same label; {deeper}, or pass "
            f"classes={names!r} if that is meant."
        ]
    for pattern, kind in (SPLIT, "splits"), (_NOT_A_CLASS, "kinds of file"):
        # A download often has one more folder, of images to predict on. One name alone may be a class, like 'train'.
        if len(found := list(filter(pattern.fullmatch, names))) >= max(2, len(names) - 1):
            return [
                f"The classes {some(found)} look like {kind}; name one of them as the root, or pass classes= "
                "if they are classes."
            ]
    return []


def _torchvisions_extra_samples(root: str, tree: Tree, with_top: bool) -> list[str]:
    """Return warnings about what torchvision would take as samples, and was skipped here."""
    warnings = []
    files = [
        os.path.join(path, name)
        for path, directory in tree.directories.items()
        if path
        for name in unpacked(directory.others)
        if has_image_ending(name)
    ]
    folders = [
        os.path.join(path, name)
        for path, directory in tree.directories.items()
        if path or with_top
        for name in directory.folders
        if is_hidden(name)
    ]
    if hidden := files or _first_with_images(root, folders):
        warnings.append(
            f"Skipped hidden images ({some(hidden)}) that torchvision would take as samples; delete or rename them."
        )
    if tree.loops:
        warnings.append(
            f"Skipped links back to a folder above ({some(tree.loops)}), through which torchvision would repeat "
            "samples; delete them."
        )
    return warnings


def _first_with_images(root: str, folders: Iterable[str]) -> list[str]:
    """Return the first of the folders that holds an image or is too large to search, in a list."""
    peeks = 0
    for folder in folders:
        waiting = [os.path.join(root, folder)]
        while waiting:
            if (peeks := peeks + 1) > _MOST_PEEKS:
                return [f"any in {folder}"]
            with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    if entry.is_dir():
                        waiting.append(entry.path)
                    elif has_image_ending(entry.name):
                        return [folder]
    return []
