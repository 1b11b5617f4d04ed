"""A check's report, for people."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from feedline.cli.check.summary import spread
from feedline.cli.output import counted, say, titled
from feedline.cli.parts import class_title

_MOST_CLASSES_LISTED = 20
_EXAMPLES = 3


def show(report: dict[str, Any]) -> None:
    say(report["path"], "bold")
    for title, lines in (
        ("Samples", [_samples(report)]),
        ("Classes", _classes(report["classes"])),
        *(_images(report["images"]) if report["images"] else ()),
        ("Shapes", [_tally(report["shapes"], "; ")] if report["shapes"] else []),
        ("Odd", [f"{each['reason']} ({each['count']:,}): {_some(each)}" for each in report["odd"]]),
        ("Skipped", [f"{each['reason']} ({each['count']:,}): {_some(each)}" for each in report["skipped"]]),
    ):
        titled(title, lines)
    say("")
    for bad in report["bad"]:
        say(f"{bad['file'] or 'sample ' + str(bad['index'])}: {bad['cause']}", "red")
    for problem in report["problems"]:
        say(problem, "red")
    say(_verdict(report), "bold green" if report["ok"] else "bold red")


def _verdict(report: dict[str, Any]) -> str:
    if not report["bad"]:
        return "Every sample can be read" + ("." if report["ok"] else ", but training would fail.")
    shards = sum(bad["index"] is None for bad in report["bad"])
    samples = f"{counted(len(report['bad']) - shards, 'bad sample')} of {report['samples']:,}"
    if not report["samples"]:
        return f"{counted(shards, 'bad shard')}, and no sound one."
    return f"{counted(shards, 'bad shard')}, and in the others {samples}." if shards else f"{samples}."


def _samples(report: dict[str, Any]) -> str:
    sources = report["sources"]
    where = ", ".join(each["type"] + (f" {each['samples']:,}" if len(sources) > 1 else "") for each in sources)
    return f"{report['samples']:,}" + (f" ({where})" if where else "")


def _classes(classes: list[dict[str, Any]]) -> Iterator[str]:
    used = [each for each in classes if each["samples"]]
    if used:
        sizes = spread(Counter(each["samples"] for each in used))
        if sizes["min"] == sizes["max"]:
            yield f"{len(used):,}, with {counted(sizes['min'], 'sample')} each"
        else:
            yield f"{len(used):,}, with {_range(sizes)} samples each; imbalance {sizes['max'] / sizes['min']:.1f} to 1"
        ranked = sorted(used, key=lambda each: -each["samples"])
        if len(used) <= _MOST_CLASSES_LISTED:
            total, digits = sum(each["samples"] for each in used), len(f"{sizes['max']:,}")
            for each in used:
                yield f"{each['samples']:>{digits},} {each['samples'] / total:6.1%}  {_title(each)}"
        elif sizes["min"] != sizes["max"]:
            for end, some in ("largest", ranked[:_EXAMPLES]), ("smallest", ranked[::-1][:_EXAMPLES]):
                yield f"{end}: " + ", ".join(f"{_title(each)} ({each['samples']:,})" for each in some)
    if empty := [_title(each) for each in classes if not each["samples"]]:
        yield f"{len(empty):,} with no sound sample: {_some({'examples': empty, 'count': len(empty)})}"


def _images(images: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    stored = f"{decimal(images['bytes'])} in all, {decimal(images['bytes'] // images['count'])} an image"
    yield "Sizes", [f"{_range(images['width'])} wide, {_range(images['height'])} high", stored]
    yield "Formats", [_tally(images["formats"], ", ")]
    yield "Colours", [_tally(images["modes"], ", ")]
    # Rounded down, so that 100% means all.
    native = f"{1000 * images['native'] // images['count'] / 10:g}% ({images['native']:,} of {images['count']:,})"
    rest = "" if images["native"] == images["count"] else f"; slower, in Pillow: {_tally(images['not_native'], ', ')}"
    yield "Native", [f"none: {images['native_missing']}" if images["native_missing"] else native + rest]


def _title(entry: dict[str, Any]) -> str:
    return class_title(entry["label"], entry["name"])


def _range(values: dict[str, int]) -> str:
    if values["min"] == values["max"]:
        return f"{values['min']:,}"
    return f"{values['min']:,} to {values['max']:,} (median {values['median']:,})"


def _tally(counts: dict[str, int], separator: str) -> str:
    listed = [f"{name} ({count:,})" for name, count in counts.items()]
    return separator.join(listed[:8] + ["others"] * (len(listed) > 8))


def _some(entry: dict[str, Any]) -> str:
    examples = entry["examples"][:_EXAMPLES]
    more = entry["count"] - len(examples)
    return ", ".join(examples) + (f" and {more:,} more" if more else "")
