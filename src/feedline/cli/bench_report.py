"""The report of `feedline bench`, as the plain data that `--json` prints and as text for people."""

import statistics
from typing import Any

from feedline.cli.bench_diagnosis import STAGES, DropInFigures, EpochFigures, Figures, diagnose
from feedline.cli.output import counted, say, titled
from feedline.storage.objects import shown

_STAGE_NAMES = dict(zip(STAGES, ("reading", "decoding", "transform", "__getitem__", "collation"), strict=True))
_TITLE_WIDTH = 33
_UNSTEADY = 1.3  # Runs differ widely if the fastest is this many times as fast as the slowest.


def summarise_bench(path: str, figures: Figures) -> dict[str, Any]:
    stock = [{"workers": workers, **_rates(rates)} for workers, rates in sorted(figures.stock.items())]
    return {
        "version": 1,
        "path": shown(path),
        "source": figures.source,
        "transform": figures.recipe,
        "samples": figures.samples,
        "samples_timed": figures.samples_timed,
        "bad_samples": figures.bad_samples,
        "batch_size": figures.batch_size,
        "cores": figures.cores,
        "workers": figures.workers,
        "stock": max(stock, key=lambda each: each["rate"], default=None),
        "stock_tried": stock,
        "drop_in": figures.drop_in and _drop_in(figures.drop_in),
        "as_stored": _epoch(figures.as_stored),
        "first_epoch": _epoch(figures.first),
        "later_epochs": _epoch(figures.later),
        "is_indexed": figures.index_hit_rate is not None,
        "python_steps": figures.python_steps,
        "limits": [limit._asdict() for limit in diagnose(figures)],
    }


def show_bench(report: dict[str, Any]) -> None:
    say(report["path"], "bold")
    timed = f", of which {report['samples_timed']:,} were timed" if report["samples_timed"] < report["samples"] else ""
    titled("Samples", [f"{report['samples']:,} ({report['source']}){timed}; {report['transform']}"])
    workers = counted(report["workers"], "worker") if report["workers"] else "no need of workers"
    titled("Set-up", [f"batches of {report['batch_size']:,}, {counted(report['cores'], 'core')}, {workers}"])
    say("")
    _show_rates(report)
    say("")
    if report["drop_in"] and (stats := report["drop_in"]["stats"])["images"]:
        fast = f"feedline.DataLoader took the fast way for {stats['fast']:,} of {counted(stats['images'], 'image')}"
        titled("Images", [fast, *(f"{count:,} fell back: {reason}" for reason, count in stats["fallbacks"].items())])
    say("The rest is about feedline.Loader.", "dim")
    shares = report["later_epochs"]["shares"]
    titled("Time", [", ".join(f"{_STAGE_NAMES[each]} {shares[each]:.0%}" for each in STAGES if shares[each] >= 0.005)])
    for number, limit in enumerate(report["limits"]):
        titled("Also" if number else "Limit", [limit["cause"]])
        titled("Change", [limit["remedy"]])
    say("")
    if report["bad_samples"]:
        say(f"{counted(report['bad_samples'], 'bad sample')} left out; `feedline check` lists them all.", "red")
    say("No model ran. If yours takes fewer samples a second than this, loading is not what holds it up.", "dim")


def _show_rates(report: dict[str, Any]) -> None:
    stock, rows = report["stock"], {}
    later = "indexed" if report["is_indexed"] else "later epochs"
    if drop_in := report["drop_in"]:
        rows["feedline.DataLoader, first epoch"] = drop_in["first_epoch"]
        rows["feedline.DataLoader, later epochs"] = drop_in["later_epochs"]
    rows |= {"feedline.Loader, first epoch": report["first_epoch"], f"feedline.Loader, {later}": report["later_epochs"]}
    if stock:
        tried = ", ".join(str(each["workers"]) for each in report["stock_tried"])
        _row("torch's DataLoader", stock, f"with {counted(stock['workers'], 'worker')}, the best of {tried}")
    for title, row in rows.items():
        _row(title, row, f"{row['rate'] / stock['rate']:.1f} times torch's" if stock else "", "bold")
    if any(limit["kind"] == "storage" for limit in report["limits"]):
        _row("feedline.Loader, first reading", report["as_stored"], "before the system had cached anything")
    if any(max(row["runs"]) > _UNSTEADY * min(row["runs"]) for row in [*rows.values(), *[stock] * bool(stock)]):
        say("The runs differed widely: try a quiet machine, or more --seconds.", "yellow")


def _row(title: str, row: dict[str, Any], remark: str, style: str | None = None) -> None:
    say(f"{title:<{_TITLE_WIDTH}}{row['rate']:>10,.0f} samples/s  {remark}".rstrip(), style, indent=_TITLE_WIDTH)


def _drop_in(figures: DropInFigures) -> dict[str, Any]:
    rates = {"first_epoch": _rates(figures.first_rates), "later_epochs": _rates(figures.later_rates)}
    return {"workers": figures.workers, **rates, "stats": figures.stats}


def _epoch(epoch: EpochFigures) -> dict[str, Any]:
    return {**_rates(epoch.rates), "shares": {stage: epoch.share(stage) for stage in STAGES}}


def _rates(rates: list[float]) -> dict[str, Any]:
    return {"rate": statistics.median(rates), "runs": rates}
