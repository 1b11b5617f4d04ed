"""Writes the generated and odd JPEGs that .ci/kernels compares on: python tests/kernels/write_files.py FOLDER"""

import itertools
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.native import encoded, picture
from support.odd_jpegs import odd_jpeg


def files():
    chance = random.Random(0)
    sides = [1, 2, 4, 5, 15, 17, 33, 64, 65, 130, 257]
    for seed, (width, height) in enumerate(itertools.product(sides, [1, 3, 18, 71, 200])):
        yield encoded(
            picture(width, height, seed, chance.choice([0, 10, 120]), chance.choice([1, 3, 3, 3])),
            subsampling=seed % 3,
            quality=chance.choice([5, 60, 90, 100]),
            optimize=chance.random() < 0.5,
            restart_marker_blocks=chance.choice([0, 0, 1, 5]),
        )
    for seed, layout in enumerate([(1, 1, 3), (2, 1, 3), (2, 2, 3), (2, 2, 1)] * 3):
        yield odd_jpeg(seed, 20 + seed, [50, 400][seed // 4 % 2], *layout, [0, 0, 3][seed % 3], seed >= 4)
    # Some of these have samples out of range, which every path must decline alike.
    for seed, largest_step in itertools.product(range(8), [6, 12, 24, 255, 32767]):
        yield odd_jpeg(seed, 8, 8, 1, 1, 1, 0, False, largest_step)


if __name__ == "__main__":
    for number, data in enumerate(files()):
        Path(sys.argv[1], f"{number:03}.jpg").write_bytes(data)
