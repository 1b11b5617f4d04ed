"""Writes legal JPEGs that no common encoder would: any Huffman codes, any symbols, tables for each component."""

import random
import struct

_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0


def odd_jpeg(seed, width, height, across, down, components, restart_interval, share_codes, largest_step=3):
    chance = random.Random(seed)
    ac_symbols = [_END_OF_BLOCK, _SIXTEEN_ZEROS, 0x30, *(run << 4 | size for run in range(16) for size in range(1, 9))]
    codes = [(_code(chance, range(9)), _code(chance, ac_symbols)) for _ in range(components)]
    slots = [0 if share_codes else index for index in range(components)]

    header = b"\xff\xd8"
    for index, (dc, ac) in enumerate(codes):
        steps = [chance.randint(0, largest_step) for _ in range(64)]
        header += _segment(0xDB, bytes([0x10 | index]) + struct.pack(">64H", *steps))
        header += _segment(0xC4, bytes([index]) + _definition(dc) + bytes([0x10 | index]) + _definition(ac))
    samplings = [across << 4 | down, 0x11, 0x11]
    frame = b"".join(bytes([7 + index, samplings[index], index]) for index in range(components))
    header += _segment(0xC1, struct.pack(">BHHB", 8, height, width, components) + frame)
    header += _segment(0xDD, struct.pack(">H", restart_interval))
    tables = b"".join(bytes([7 + index, 0x11 * slots[index]]) for index in range(components))
    header += _segment(0xDA, bytes([components]) + tables + b"\0\x3f\0")

    if components == 1:
        across = down = 1
    mcus = -(-width // (8 * across)) * -(-height // (8 * down))
    blocks = [0] * (across * down) + [1, 2][: components - 1]
    interval, scan = restart_interval or mcus, b""
    for number, first in enumerate(range(0, mcus, interval)):
        predictors = [0, 0, 0]
        bits = "".join(
            _block(chance, *codes[slots[component]], predictors, component)
            for _ in range(min(interval, mcus - first))
            for component in blocks
        )
        bits += "1" * (-len(bits) % 8)
        scan += bytes([0xFF, 0xD0 + (number - 1) % 8]) if number else b""
        scan += int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
    return header + scan + b"\xff\xd9"


def _segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _code(chance, symbols):
    """Each symbol's word, in canonical order, with lengths from 1 to 16 bits."""
    symbols = chance.sample(list(symbols), len(symbols))
    room, lengths = 2**16 - 1, []
    for left in reversed(range(len(symbols))):
        length = chance.randint(1, 16)
        while room - 2 ** (16 - length) < left:
            length += 1
        room -= 2 ** (16 - length)
        lengths.append(length)
    words, position = {}, 0
    for symbol, length in zip(symbols, sorted(lengths), strict=True):
        words[symbol] = f"{position:016b}"[:length]
        position += 2 ** (16 - length)
    return words


def _definition(words):
    lengths = [len(word) for word in words.values()]
    return bytes(lengths.count(length) for length in range(1, 17)) + bytes(words)


def _magnitude(value):
    size = abs(value).bit_length()
    return f"{value if value > 0 else value + 2**size - 1:0{size}b}" if value else ""


def _block(chance, dc, ac, predictors, component):
    difference = chance.randint(-100, 100) - predictors[component]
    predictors[component] += difference
    bits, k = dc[abs(difference).bit_length()] + _magnitude(difference), 0
    longest_run, stop = chance.choice([0, 2, 15]), chance.choice([1, 10, 62, 64])
    while k < 63:
        if k >= stop:
            return bits + ac[chance.choice([_END_OF_BLOCK, 0x30])]
        if chance.random() < 0.02:
            bits, k = bits + ac[_SIXTEEN_ZEROS], k + 16
            continue
        run = chance.randint(0, longest_run)  # which may overshoot the block
        value = chance.choice([-1, 1]) * chance.randint(1, 255 if k == 0 else 12)
        bits, k = bits + ac[run << 4 | abs(value).bit_length()] + _magnitude(value), k + run + 1
    return bits
