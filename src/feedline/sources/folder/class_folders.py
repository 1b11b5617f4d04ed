"""Labels images by the folder that they lie in, and says where the result differs from torchvision's."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from feedline.errors import ConfigError
from feedline.sources.folder import skipped as reasons
from feedline.sources.folder.directory import IMAGE_ENDINGS, has_image_ending, is_hidden, unpacked
from feedline.sources.folder.listing import Labelled, Listing
from feedline.sources.folder.scan import Tree
from feedline.sources.folder.skipped import Skipped, some

_MOST_PEEKS = 300  # folders; a hidden one may be a file server's snapshots of everything


def label_by_folder(root: str, tree: Tree, classes: Mapping[str, int] | None) -> Labelled:
    top = tree.directories[""]
    folders = [name for name in top.folders if not is_hidden(name)]
    class_to_idx = {name: label for label, name in enumerate(folders)} if classes is None else dict(classes)
    if unknown := [name for name in folders if name not in class_to_idx]:
        raise ConfigError(f"{root!r} has folders that classes= lacks: {some(unknown)}; add them to classes=.")
    filled = [(path, path.partition(os.sep)[0], d.images) for path, d in tree.directories.items() if path and d.images]
    skipped = Skipped.of(tree)
    skipped.add_all("", unpacked(top.images), reasons.OUTSIDE)
    if not filled:
        raise ConfigError(
            f"{root!r} has no images in class folders; lay them out as <root>/<class>/<image>, each ending in one of "
            f"{' '.join(IMAGE_ENDINGS)}, or pass labels=FILE." + (f" Skipped: {skipped.describe()}." if skipped else "")
        )
    empty = sorted(set(folders) - {name for _, name, _ in filled})
    skipped.add_all("", empty, reasons.EMPTY)
    listing = Listing.of_folders(root, [(path, images, class_to_idx[name]) for path, name, images in filled])
    warnings = _other_samples(root, tree, classes is None)
    if classes is None:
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


def _other_samples(root: str, tree: Tree, with_top: bool) -> list[str]:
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
    """The first of the folders that holds an image, or that is too large to tell."""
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
