"""Fuzzes one Python parser with Atheris: python fuzz/python/main.py TARGET CORPUS [libFuzzer's options]

A target is a module beside this one with `seeds()` and `check(data, scratch)`.
"""

import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import torchvision  # noqa: F401  (now, so that it is not instrumented)

if __name__ == "__main__":
    name, corpus = sys.argv[1], Path(sys.argv[2])
    with atheris.instrument_imports(include=["feedline"]):
        target = importlib.import_module(f"{name}_target")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("ignore")
    scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=corpus.parent))
    os.environ["FEEDLINE_CACHE"] = str(scratch / "cache")
    atheris.Setup([sys.argv[0], *sys.argv[2:]], lambda data: target.check(data, scratch))
    atheris.Fuzz()
