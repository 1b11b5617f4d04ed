"""Arm instructions for each image of the training transform, with NEON and with the portable code.

It counts them in qemu-user's trace, so it gives no time. Needs Debian or Ubuntu on x86-64.
"""

import argparse
import re
import subprocess
from collections import Counter
from pathlib import Path

import harness

# The first pattern that a function's name holds gives its stage.
STAGES = {
    "IDCT": "inverse_dct",
    "Colour": "to_rgb|upsample|interpolate|chroma_row|Decoder4rows",
    "Resize": "Resizer|across_|down_|Across|Taps",
    "Output": "look_up|write_",
    "Huffman decoding": "RowDecoder|Segments|read_segments|Huffman|Codebook",
    "Other": "",
}


def count(command: list[str]) -> Counter[str]:
    """The trace lists a block's instructions when it is translated, and then names it each time that it runs."""
    sizes: dict[int, int] = {}
    runs: Counter[bytes] = Counter()
    traced = [command[0], "-d", "in_asm,exec,nochain", "-D", "/dev/stdout", *command[1:]]
    with subprocess.Popen(traced, stdout=subprocess.PIPE, cwd=harness.PROJECT) as process:
        assert process.stdout
        block, counting = None, False
        for line in process.stdout:
            if line.startswith(b"Trace"):
                runs[line] += counting
            elif line.startswith(b"IN:"):
                block, counting = None, counting or line.split() == [b"IN:", b"train"]
            elif line.startswith(b"0x"):
                address = int(line.partition(b":")[0], 16)
                block = block or address
                sizes[block] = (address - block) // 4 + 1
    if process.returncode or not counting:
        raise SystemExit(f"{' '.join(command)} failed.")
    stages: Counter[str] = Counter()
    for line, times in runs.items():
        place, _, function = line.decode().partition("]")
        stage = next(stage for stage, pattern in STAGES.items() if re.search(pattern, function))
        stages[stage] += times * sizes[int(place.split("/")[1], 16)]
    return stages + Counter({"All": stages.total()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of baseline JPEGs")
    parser.add_argument("--files", type=int, default=8, help="how many of them to take, evenly spaced")
    options = parser.parse_args()
    photos = sorted(options.photos.resolve().glob("*/*"))
    if not 0 < options.files <= len(photos):
        parser.error(f"--files must be from 1 to {len(photos)}, the number of files in the folders of {options.photos}")
    files = [str(photos[index * len(photos) // options.files]) for index in range(options.files)]
    # Without this flag, small stages would vanish into their callers.
    build = [str(harness.PROJECT / "tests/kernels/build"), "aarch64", "-fno-inline-functions-called-once"]
    driver = subprocess.check_output(build, text=True).split()
    portable, neon = (count([*driver, code, "train", *files]) for code in ("portable", "vector"))
    rows = [
        [
            stage,
            *(f"{each[stage] / len(files) / 1000:,.0f}" for each in (portable, neon)),
            f"{portable[stage] / neon[stage]:.2f}",
        ]
        for stage in [*STAGES, "All"]
    ]
    harness.table(["Thousands of instructions for each image", "Portable", "NEON", "Ratio"], rows)


if __name__ == "__main__":
    main()
