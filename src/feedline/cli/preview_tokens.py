"""Shows rows of tokens for `feedline preview`: as text, and as pictures of their documents and targets."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from PIL import Image

from feedline.cli import output
from feedline.cli.preview_sheet import Tile
from feedline.errors import ConfigError, SampleError
from feedline.sampling.permutation import Indices
from feedline.sources.text.samples import IGNORED, tokens_and_labels

_COLOURS = np.array([(102, 170, 238), (238, 170, 85), (119, 204, 136), (204, 136, 221), (238, 119, 119)], np.uint8)
_SIDE = 192
_SHOWN_DOCUMENTS, _SHOWN_TOKENS = 4, 16

Decode = Callable[[list[int]], str]


class TokenRow(NamedTuple):
    tokens: Indices
    is_target: Any  # This tells for each token whether the model learns to predict it.
    starts: Indices | None  # Documents start at these places, if that is known.


_FILE = "tokenizer.json"


def decoder(tokenizer: str | None) -> Decode:
    if tokenizer is None:
        return lambda ids: " ".join(map(str, ids))
    try:
        from tokenizers import Tokenizer

        loaded = Tokenizer.from_file(os.path.join(tokenizer, _FILE) if os.path.isdir(tokenizer) else tokenizer)
    except ImportError:
        raise ConfigError("--tokenizer needs the tokenizers package; pip install tokenizers.") from None
    except Exception as error:  # The library raises plain Exceptions.
        raise ConfigError(
            f"Cannot load --tokenizer {tokenizer}: {error}; name a {_FILE} on this machine, or a folder that has one."
        ) from None
    return lambda ids: repr(loaded.decode(ids, skip_special_tokens=False))


def rows_in(batch: Any) -> list[TokenRow]:
    """Take apart windows, or dicts as transformers takes them. Any other batch has no rows."""
    labels = None
    if isinstance(batch, Mapping):
        inputs, labels, positions = (batch.get(key) for key in ("input_ids", "labels", "position_ids"))
    elif isinstance(batch, tuple | list) and len(batch) in (2, 3) and all(map(_are_ids, batch)):
        inputs, positions = batch[0], batch[2] if len(batch) == 3 else None
        labels = torch.nn.functional.pad(batch[1][:, :-1], (1, 0))  # A window's targets are shifted.
    else:
        return []
    if not _are_ids(inputs):
        return []
    labels, positions = (
        each if _are_ids(each) and each.shape == inputs.shape else None for each in (labels, positions)
    )
    return [
        TokenRow(
            tokens,
            np.ones(len(tokens), bool) if labels is None else labels[row].numpy() != IGNORED,
            None if positions is None else np.flatnonzero(positions[row].numpy()[1:] == 0) + 1,
        )
        for row, tokens in enumerate(inputs.numpy())
    ]


def tile_of(row: TokenRow, decode: Decode) -> Tile:
    """Draw the tokens in reading order. Each document has a colour, which is dark where a token is no target."""
    length, starts = len(row.tokens), [] if row.starts is None else row.starts.tolist()
    colours = _COLOURS[np.searchsorted(starts, np.arange(length), "right") % len(_COLOURS)]
    width = int(np.ceil(np.sqrt(length)))
    pixels = np.zeros((width * width, 3), np.uint8)
    pixels[:length] = np.where(row.is_target[:, None], colours, colours // 3)
    picture = Image.fromarray(pixels.reshape(width, width, 3)).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
    count = output.counted(length, "token") if row.starts is None else output.counted(len(starts) + 1, "sequence")
    caption = [f"{count}, {row.is_target.mean():.0%} targets"]
    for start, stop in itertools.islice(itertools.pairwise([0, *starts, length]), _SHOWN_DOCUMENTS):
        shown = row.tokens[start:stop][:_SHOWN_TOKENS].tolist()
        caption.append(decode(shown) + (f" ... ({stop - start:,} in all)" if stop - start > len(shown) else ""))
    return Tile(picture, caption)


def tile_of_columns(columns: Mapping[str, Any], decode: Decode) -> Tile:
    """Show a row of a table: its tokens if it has any, and the beginning of each other column."""
    tile, others = Tile(Image.new("RGB", (_SIDE, 1)), []), dict(columns)
    with contextlib.suppress(SampleError):
        tokens, labels = tokens_and_labels(columns)
        if len(tokens):
            tile = tile_of(TokenRow(tokens, labels != IGNORED, None), decode)
            del others["input_ids"]
    return Tile(tile.picture, [*tile.caption, *(f"{name}: {value!r:.100}" for name, value in others.items())])


def _are_ids(value: Any) -> TypeGuard[torch.Tensor]:
    is_rows = isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() > 0
    return is_rows and value.dtype in (torch.int32, torch.int64)
