"""`feedline stream` describes the streams on a Redis server."""

import json
from typing import Any

from rich.filesize import decimal

from feedline.cli import output
from feedline.errors import FeedlineError, StreamError
from feedline.stream.server import Server
from feedline.stream.wire_format import StoredStream, stream_names

_TIMEOUT_SECONDS = 3.0


def show_streams(url: str, name: str | None, as_json: bool) -> None:
    server = Server(url, timeout=_TIMEOUT_SECONDS)
    names = stream_names(server) if name is None else [name]
    reports = [report for each in names if (report := _report(server, each, is_listing=name is None))]
    if name is not None and not reports:
        raise StreamError(f"There is no stream {name!r} at {server}; leave the name out to see those that exist.")
    if as_json:
        output.print_json(reports)
        return
    output.say(f"{output.counted(len(reports), 'stream')} at {server}")
    for report in reports:
        output.heading(report["name"])
        for label, text in _lines(report).items():
            output.say(f"  {label:<9}{text}", indent=11)


def _report(server: Server, name: str, is_listing: bool) -> dict[str, Any] | None:
    try:
        stream = StoredStream(server, name)
        if (info := stream.info()) is None:
            return None
    except FeedlineError as error:
        if not is_listing:
            raise
        return {"name": name, "error": str(error)}  # One damaged stream must not hide the others.
    seconds, microseconds = server.call(stream.key, "TIME")
    sample_bytes, duration = sum(kind.nbytes for kind in info.fields.values()), info.updated - info.created
    rate = info.stop / duration if info.chunks > 1 and duration > 0 else None
    return {
        "name": name,
        "ended": info.ended,
        "writers": info.writers,
        "finished_writers": info.finished,
        "fields": {field: {"dtype": kind.dtype, "shape": list(kind.shape)} for field, kind in info.fields.items()},
        "samples": info.stop - info.first,
        "bytes": (info.stop - info.first) * sample_bytes,
        "written": info.stop,
        "chunks": info.chunks,
        "dropped": info.dropped,
        "max_samples": info.max_samples,
        "when_full": info.when_full,
        "samples_per_second": rate,
        "bytes_per_second": None if rate is None else rate * sample_bytes,
        "idle_seconds": round(max(int(seconds) + int(microseconds) / 1e6 - info.updated, 0), 3),
        "metadata": info.metadata,
    }


def _lines(report: dict[str, Any]) -> dict[str, str]:
    if "error" in report:
        return {"error": report["error"]}
    still_open = (
        "open: {finished_writers} of {writers} writers have finished, and it last grew {idle_seconds:,.0f} s ago"
    )
    fields = [f"{name} {kind['dtype']}{kind['shape']}" for name, kind in report["fields"].items()]
    lines = {
        "state": "ended" if report["ended"] else still_open.format_map(report),
        "fields": ", ".join(fields) or "none yet",
        "size": f"{report['samples']:,} samples, {decimal(report['bytes'])}",
        "written": "{written:,} samples in {chunks:,} chunks".format_map(report),
        "rate": "not known yet",
    }
    if (rate := report["samples_per_second"]) is not None:
        lines["rate"] = f"{rate:,.1f} samples/s, {decimal(round(report['bytes_per_second']))}/s, on average"
    if report["max_samples"] is not None:
        lines["bound"] = "{max_samples:,} samples, when full {when_full}; {dropped:,} dropped".format_map(report)
    if report["metadata"]:
        lines["metadata"] = json.dumps(report["metadata"], ensure_ascii=False)
    return lines
