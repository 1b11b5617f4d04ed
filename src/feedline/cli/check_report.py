"""The report of `feedline check`, as the plain data that `--json` prints and as text for people."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from feedline.cli.check_findings import Findings
from feedline.cli.datasets import class_names, class_title, innermost_of, layers_of
from feedline.cli.output import counted, say, titled
from feedline.image.extension import native_missing
from feedline.sources.folder.dataset import ImageFolder, skipped_of
from feedline.sources.text.packed import Packed, describe_packing
from feedline.storage.objects import shown

_MOST_CLASSES_LISTED = 20
_EXAMPLES = 3


def summarise_check(
    path: str,
    sources: list[Any],
    findings: Findings,
    problems: list[str],
    is_configured: bool,
    tokens: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Without a config the transform was the check's own, so the shapes of images would tell the user nothing."""
    datasets = innermost_of(*sources)
    return {
        "version": 1,
        "path": shown(path),
        "ok": not findings.bad and not problems,
        "sources": [{"type": type(source).__name__, "samples": len(source)} for source in sources],
        "samples": findings.samples,
        "classes": _summarise_classes(findings, datasets),
        "images": _summarise_images(findings) if findings.formats else None,
        "tokens": tokens,
        "packing": [layer.stats() for each in sources for layer in layers_of(each) if isinstance(layer, Packed)],
        "shapes": dict(findings.shapes.most_common()) if is_configured or not findings.formats else None,
        "odd": [
            {"reason": reason, "count": count, "examples": findings.examples[reason]}
            for reason, count in findings.oddities.most_common()
        ],
        "skipped": _summarise_skipped(datasets),
        "bad": [{"index": sample, "file": file, "cause": cause} for sample, file, cause in findings.bad],
        "problems": problems,
    }


def _summarise_classes(findings: Findings, datasets: list[Any]) -> list[dict[str, Any]]:
    """Classes that have no sound sample are listed too."""
    counts = findings.classes
    named: set[tuple[int, str | None]] = {pair for each in datasets for pair in class_names(each).items()}
    return [
        {"label": label, "name": name, "samples": counts[label, name]}
        for label, name in sorted(named | counts.keys(), key=lambda pair: (pair[0], pair[1] or ""))
    ]


def _summarise_images(findings: Findings) -> dict[str, Any]:
    native = findings.formats.total() - findings.slow_formats.total()
    return {
        "count": findings.formats.total(),
        "bytes": findings.stored_bytes,
        "width": spread(findings.widths),
        "height": spread(findings.heights),
        "formats": dict(findings.formats.most_common()),
        "modes": dict(findings.modes.most_common()),
        "native": native,
        "native_share": native / findings.formats.total(),
        "not_native": dict(findings.slow_formats.most_common()),
        "native_missing": native_missing(),
    }


def spread(counts: Counter[int]) -> dict[str, int]:
    values, total = sorted(counts), counts.total()
    so_far = itertools.accumulate(counts[value] for value in values)
    median = next(value for value, count in zip(values, so_far, strict=True) if 2 * count >= total)
    return {"min": values[0], "median": median, "max": values[-1]}


def _summarise_skipped(datasets: list[Any]) -> list[dict[str, Any]]:
    reasons: dict[str, dict[str, Any]] = {}
    for folder in (each for each in datasets if isinstance(each, ImageFolder)):
        skipped = skipped_of(folder)
        for reason, count in skipped.counts.items():
            reasons.setdefault(reason, {"reason": reason, "count": 0, "examples": []})["count"] += count
        for path, reason in skipped:
            reasons[reason]["examples"].append(os.path.join(folder.root, path))
    return list(reasons.values())


def show_check(report: dict[str, Any]) -> None:
    say(report["path"], "bold")
    for title, lines in (
        ("Samples", [_samples(report)]),
        ("Classes", _classes(report["classes"])),
        *(_images(report["images"]) if report["images"] else ()),
        *(_tokens(report["tokens"]) if report["tokens"] else ()),
        ("Packing", [line for stats in report["packing"] for line in describe_packing(stats)]),
        ("Shapes", [_tally(report["shapes"], "; ")] if report["shapes"] else []),
        ("Odd", map(_reason, report["odd"])),
        ("Skipped", map(_reason, report["skipped"])),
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
    if report["tokens"] and shards == len(report["bad"]):
        return f"{counted(shards, 'bad token file')}."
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
        yield f"{len(empty):,} with no sound sample: {_some(empty, len(empty))}"


def _images(images: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    stored = f"{decimal(images['bytes'])} in all, {decimal(images['bytes'] // images['count'])} an image"
    yield "Sizes", [f"{_range(images['width'])} wide, {_range(images['height'])} high", stored]
    yield "Formats", [_tally(images["formats"], ", ")]
    yield "Colours", [_tally(images["modes"], ", ")]
    # The share is rounded down, so that 100% means all.
    native = f"{1000 * images['native'] // images['count'] / 10:g}% ({images['native']:,} of {images['count']:,})"
    rest = "" if images["native"] == images["count"] else f"; slower, in Pillow: {_tally(images['not_native'], ', ')}"
    yield "Native", [f"none: {images['native_missing']}" if images["native_missing"] else native + rest]


def _tokens(tokens: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    ids, documents = tokens["ids"], tokens["documents"]
    lines = [f"{tokens['count']:,}" + (f", with ids from {ids['min']:,} to {ids['max']:,}" if ids else "")]
    if documents:
        lines.append(f"{counted(documents['count'], 'document')} in indexes, of {_range(documents['length'])} tokens")
    yield "Tokens", lines + [f"{name} comes {counted(count, 'time')}" for name, count in tokens["separators"].items()]
    yield "Formats", [_tally(tokens["formats"], ", ")]


def _title(entry: dict[str, Any]) -> str:
    return class_title(entry["label"], entry["name"])


def _range(values: dict[str, int]) -> str:
    if values["min"] == values["max"]:
        return f"{values['min']:,}"
    return f"{values['min']:,} to {values['max']:,} (median {values['median']:,})"


def _tally(counts: dict[str, int], separator: str) -> str:
    listed = [f"{name} ({count:,})" for name, count in counts.items()]
    return separator.join(listed[:8] + ["others"] * (len(listed) > 8))


def _reason(entry: dict[str, Any]) -> str:
    return f"{entry['reason']} ({entry['count']:,}): {_some(entry['examples'], entry['count'])}"


def _some(examples: list[str], count: int) -> str:
    more = count - len(examples[:_EXAMPLES])
    return ", ".join(examples[:_EXAMPLES]) + (f" and {more:,} more" if more else "")
