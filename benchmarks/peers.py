"""Feedline against torchvision, webdataset, litdata, DALI, FFCV, SPDL and timm, on the same files, cores and work.

The first run installs the peers in an environment of their own and converts the files for them; both are kept. Every
peer is checked against torchvision and gets its best number of workers; Feedline has its defaults. Linux on x86-64.
"""

import argparse
import importlib.metadata
import json
import statistics
from pathlib import Path
from typing import Any

import chart
import harness
import peers_env

WORKS = {
    "training": "Training transform",
    "evaluation": "Evaluation transform",
    "deit": "DeiT recipe with Mixup",
    "fashion": "Fashion-MNIST",
}
RATIOS = [
    ("training", "Feedline, indexed", "torchvision + Pillow"),
    ("training", "Feedline, indexed", "DALI on the CPU"),
    ("training", "Feedline, indexed", "FFCV (lossy)"),
    ("training", "Feedline, indexed", "SPDL"),
    ("training", "Feedline, first epoch", "torchvision + Pillow"),
    ("training", "Feedline, first epoch", "DALI on the CPU"),
    ("evaluation", "Feedline, indexed", "torchvision + Pillow"),
    ("evaluation", "Feedline, indexed", "DALI on the CPU"),
    ("evaluation", "Feedline, Cached", "torchvision + Pillow"),
    ("deit", "Feedline, indexed", "timm in a DataLoader"),
    ("fashion", "Feedline", "torchvision + Pillow"),
    ("fashion", "Feedline", "FFCV"),
]
COLUMNS = {
    "rate": ("Images/s", ",.0f"),
    "cpu_rate": ("Per CPU-second", ",.0f"),
    "first_batch": ("First batch, s", ".2f"),
    "megabytes": ("Memory, MB", ",.0f"),
}
LIBRARIES = ["feedline", "torch", "torchvision", "pillow", "timm"]
PEER_LIBRARIES = ["webdataset", "litdata", "nvidia-dali-cuda130", "ffcv", "spdl"]


def parse() -> argparse.Namespace:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="class folders of JPEGs")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--files", type=int, default=4000, help="how many copies of the photos to make")
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement, after its warm-up")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="only torchvision and timm: no install")
    parser.add_argument("--settings", type=Path, help="an earlier run's results: skip what it checked and searched")
    parser.add_argument("--folder", type=Path, default=harness.WORK_FOLDER, help="for the environment and the files")
    parser.add_argument("--results", type=Path, default=harness.WORK_FOLDER / "results.json")
    parser.add_argument("--add", action="store_true", help="keep the other works' results, to run them in parts")
    parser.add_argument("--chart", type=Path, default=harness.PROJECT / "docs" / "speed.svg")
    parser.add_argument("--redraw", action="store_true", help="only print and draw the saved results")
    options = parser.parse_args()
    if not options.photos and not options.redraw and options.works != ["fashion"]:
        parser.error("name a folder with class folders of JPEGs")
    if options.add and not options.results.exists():
        parser.error(f"there is no {options.results} to add to")
    return options


def measure(options: argparse.Namespace) -> dict[str, Any]:
    import peers_race
    import steady

    given = json.loads(options.settings.read_text())["workers"] if options.settings else {}
    libraries = LIBRARIES + (PEER_LIBRARIES if options.peers else [])
    record = {
        "processor": harness.processor(),
        "cores": steady.CORES,
        "files": options.files,
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "workers": {},
        "results": {},
    }
    if options.add:
        earlier = json.loads(options.results.read_text())
        if differences := [key for key in record if key not in ("workers", "results") and earlier[key] != record[key]]:
            raise SystemExit(f"{options.results} has other {' and '.join(differences)} than this run. Leave out --add.")
        record = earlier
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with steady.own_cache():
        for work in options.works:
            race, known = peers_race.Race(work, options), given.get(work, {})
            if any(peer.name not in known for peer in race.peers):
                race.check()
            if work == "evaluation":  # the same decoders as in training, so the same settings
                known = record["workers"].get("training", {}) | known
            record["workers"][work] = race.search(known)
            steady.note(f"{work}: {options.rounds} rounds with workers {record['workers'][work]}")
            record["results"][work] = race.run(record["workers"][work])
            options.results.write_text(json.dumps(record, indent=1) + "\n")
    steady.note(f"Saved {options.results}; --settings takes it.")
    return record


def report(record: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    print(f"{record['cores']} cores of {record['processor']}; {versions}. Median (lowest to highest) of the rounds.")
    for work, results in record["results"].items():
        rows = [
            [name, record["workers"][work].get(name, "default")]
            + [harness.spread(harness.rates(rounds, key), style) for key, (_, style) in COLUMNS.items()]
            for name, rounds in sorted(
                results.items(), key=lambda row: -statistics.median(harness.rates(row[1], "rate"))
            )
        ]
        harness.table([WORKS[work], "Workers", *(title for title, _ in COLUMNS.values())], rows)
    ratios = [
        [WORKS[work], ours, peer, *(harness.ratio(results[ours], results[peer], key) for key in ("rate", "cpu_rate"))]
        for work, ours, peer in RATIOS
        if peer in (results := record["results"].get(work, {}))
    ]
    harness.table(["Work", "Loader", "Against", "Ratio", "Per CPU-second"], ratios)


def main() -> None:
    options = parse()
    if options.peers and not options.redraw:
        peers_env.enter(options.folder / "env")
    record = json.loads(options.results.read_text()) if options.redraw else measure(options)
    report(record)
    if "DALI on the CPU" in record["results"].get("training", {}):
        options.chart.write_text(chart.draw_peers(record))


if __name__ == "__main__":
    main()
