"""Chooses the fields of shards from what all their samples have, for a user who gave no `fields`."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence

from feedline.errors import ConfigError, warn
from feedline.sources.tars.fields import IMAGES, KEY, Choice, Fields
from feedline.sources.tars.format import Summary, kind_of
from feedline.util.formats import OTHER_PHOTO_ENDINGS

_Sets = Counter[tuple[str, ...]]  # This counts the samples that have each set of extensions.


def default_fields(summaries: Sequence[Summary]) -> Fields:
    """Take the members that at least half of the samples have, and warn of whatever that leaves in doubt."""
    sets = _Sets()
    for summary in summaries:
        for names, count in summary.extension_sets or _guessed_sets(summary):
            sets[tuple(names)] += count
    total, groups, counts = sets.total(), _groups(sets), Counter[Choice]()
    for extensions, count in sets.items():
        counts.update(dict.fromkeys((groups[each] for each in extensions), count))
    choices = sorted((choice for choice, count in counts.items() if 2 * count >= total), key=_rank)
    images, label = [choice for choice in choices if choice.is_image], Choice.of("cls")
    if is_pair := label in choices and bool(images) and images[0].extensions[0] in IMAGES:
        images.sort(key=lambda choice: (*IMAGES, choice.extensions[0]).index(choice.extensions[0]))
        choices = [images[0], label]
    needed = set(choices)
    lacking = _Sets({each: count for each, count in sets.items() if not needed <= {groups[name] for name in each}})
    if not choices or 2 * lacking.total() > total:
        raise ConfigError(
            f"The samples of these shards have different members: {_described(sets)}. Pass fields= to say which to "
            "read, with alternatives as in 'jpg;png'. A sample's key ends at the first dot of a member's base name, so "
            "files such as cat.1.jpg need other names, such as cat_1.jpg."
        )
    doubts = []
    if lacking:
        doubts.append(
            f"Reading a sample that lacks one of these is an error, unless the loader has on_error='replace': "
            f"{_described(lacking)}."
        )
    present = (name for summary in summaries for name in summary.extensions)
    if not is_pair and (rare := {name: None for name in present if groups.get(name) not in needed}):
        doubts.append(f"Most samples lack {_listed(rare)}, which is left out.")
    if hidden := {name: None for each in sets for name in _passed_over(each, choices)}:
        doubts.append(f"The {_listed(hidden)} of a sample that has another image too is left out.")
    if rivals := [each for each in images[1:] if not _is_clearly_main(images[0], each)]:
        doubts.append(f"The main image is {images[0]}, although it might be {_listed(rivals)}; the first is the main.")
    imageless = (name for each in sets if not any(kind_of(name) in IMAGES for name in each) for name in each)
    if photos := {name: None for name in imageless if f".{kind_of(name)}" in OTHER_PHOTO_ENDINGS}:
        doubts.append(
            f"Members that end in {_listed(photos)} are not opened as images; store them as .jpg or .png, or give "
            "decode= a function that opens their bytes."
        )
    if doubts:
        warn(f"The shards' fields are taken to be {_listed(choices)}. {' '.join(doubts)} Pass fields= to choose them.")
    if is_pair:
        # Beside a mask, a sample that lacks its photo must fail. Otherwise any image will do.
        is_alone = not any(each.extensions[0] in IMAGES for each in images[1:])
        return Fields([Choice.of(*IMAGES) if is_alone else images[0], label])
    choices = [Choice.of(KEY), *choices]
    return Fields(choices, [choice.extensions[0] for choice in choices])


def _guessed_sets(summary: Summary) -> list[tuple[list[str], int]]:
    """An index of version 1 lists only the first sample's extensions, and those that occur anywhere."""
    usual, images = summary.first_extensions, [each for each in summary.extensions if each in IMAGES]
    if "cls" in summary.extensions and images:
        usual = [*([each for each in usual if each in IMAGES] or images[:1]), "cls"]
    return [(usual, summary.samples)] if summary.samples else []


def _groups(sets: _Sets) -> dict[str, Choice]:
    """Give each extension its field. Images such as `jpg` and `png` share one, unless most samples have both."""
    groups = {name: Choice.of(name) for extensions in sets for name in extensions}
    alike: dict[str, list[str]] = {}
    for name in groups:
        if kind_of(name) in IMAGES:
            alike.setdefault(name.rpartition(".")[0], []).append(name)
    for names in alike.values():
        if len(names) > 1 and 2 * sum(n for each, n in sets.items() if len({*names} & {*each}) > 1) < sets.total():
            groups |= dict.fromkeys(names, Choice.of(*sorted(names, key=lambda name: IMAGES.index(kind_of(name)))))
    return groups


def _passed_over(extensions: tuple[str, ...], choices: list[Choice]) -> list[str]:
    several = (choice for choice in choices if len(choice.extensions) > 1)
    return [name for choice in several for name in [each for each in choice.extensions if each in extensions][1:]]


def _rank(choice: Choice) -> tuple[bool, bool]:
    """A photo is likelier than a mask to have a plain extension, and to be a JPEG. Equals keep the shard's order."""
    name = choice.extensions[0]
    return name not in IMAGES, kind_of(name) not in ("jpg", "jpeg")


def _is_clearly_main(image: Choice, other: Choice) -> bool:
    return _rank(image) != _rank(other) and all(map(operator.le, _rank(image), _rank(other)))


def _listed(items: Iterable[object]) -> str:
    names = [repr(str(each)) for each in items]
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _described(sets: _Sets) -> str:
    return "; ".join(f"{count:,} with {_listed(extensions)}" for extensions, count in sets.most_common(4))
