"""A check's report, as the plain data that `--json` prints."""

import itertools
import os
from collections import Counter
from typing import Any

from feedline.cli import parts
from feedline.cli.check.survey import Survey
from feedline.image.extension import native_missing
from feedline.storage.objects import shown


def summarise(path: str, survey: Survey, warned: list[str]) -> dict[str, Any]:
    findings = survey.findings
    holders = list({id(each): each for source in survey.sources for each in parts.holders_of(source)}.values())
    return {
        "version": 1,
        "path": shown(path),
        "ok": not findings.bad and not survey.problems,
        "sources": [{"type": type(source).__name__, "samples": len(source)} for source in survey.sources],
        "samples": findings.samples,
        "classes": _classes(survey, holders),
        "images": _images(survey) if findings.formats else None,
        "shapes": dict(findings.shapes.most_common()) if survey.is_configured or not findings.formats else None,
        "odd": [
            {"reason": reason, "count": count, "examples": findings.examples[reason]}
            for reason, count in findings.oddities.most_common()
        ],
        "skipped": _skipped(holders),
        "bad": [{"index": sample, "file": file, "cause": cause} for sample, file, cause in findings.bad],
        "problems": survey.problems,
        "warnings": warned,
    }


def _classes(survey: Survey, holders: list[Any]) -> list[dict[str, Any]]:
    """With those that have no sound sample."""
    counts = survey.findings.classes
    named: set[tuple[int, str | None]] = {pair for each in holders for pair in parts.class_names(each).items()}
    return [
        {"label": label, "name": name, "samples": counts[label, name]}
        for label, name in sorted(named | counts.keys(), key=lambda pair: (pair[0], pair[1] or ""))
    ]


def _images(survey: Survey) -> dict[str, Any]:
    findings = survey.findings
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


def _skipped(holders: list[Any]) -> list[dict[str, Any]]:
    reasons: dict[str, dict[str, Any]] = {}
    for holder in holders:
        if not hasattr(skipped := getattr(holder, "_skipped", None), "counts"):
            continue
        assert skipped is not None
        for reason, count in skipped.counts.items():
            reasons.setdefault(reason, {"reason": reason, "count": 0, "examples": []})["count"] += count
        for path, reason in skipped:
            reasons[reason]["examples"].append(os.path.join(getattr(holder, "root", ""), path))
    return list(reasons.values())
