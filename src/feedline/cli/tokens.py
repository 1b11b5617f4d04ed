"""Opens token files for the commands, and reads them through for `feedline check`."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.cli import datasets, output
from feedline.cli.check_findings import BadEntry, Findings
from feedline.cli.check_report import spread
from feedline.errors import ConfigError, FeedlineError
from feedline.sources.text.dataset import TokenReader, Tokens, parse_dtype, parse_separator
from feedline.sources.text.documents import Separator
from feedline.sources.text.files import TokenFiles, find_token_files, list_files
from feedline.sources.text.formats import TOKEN_SUFFIXES, DtypeError, TokenFile
from feedline.storage import Storage, StoredObject
from feedline.util.threads import as_finished

_USUAL_SEQ_LEN = 1024
_TOKENS_AT_A_TIME = 1 << 21
_SUSPECT_ZEROS = 1024


class TokenOptions(NamedTuple):
    seq_len: int | None = None
    dtype: str | None = None
    eos: int | None = None
    bos: int | None = None

    def window(self, tokens: int) -> int:
        return self.seq_len or max(min(_USUAL_SEQ_LEN, tokens - 1), 1)


NO_TOKEN_OPTIONS = TokenOptions()


def names_tokens(path: str) -> bool:
    """A folder of images or of shards may hold a stray array, so most of what is there must be token files."""
    with contextlib.suppress(FeedlineError):
        names = [each.url for each in list_files(Storage(), path, "*")]
        tokens = sum(name.endswith((*TOKEN_SUFFIXES, ".idx", ".ds.index")) for name in names)
        folders = next(os.walk(path), ("", [], []))[1]
        return tokens > len(folders) + sum(name.endswith((".tar", ".tar.gz", ".tgz")) for name in names)
    return False


def open_windows(path: str, options: TokenOptions) -> Tokens:
    """Positions are given only if the files or the options show where documents begin."""
    files = TokenFiles(Storage(), path, parse_dtype(options.dtype))
    has_documents = (options.eos, options.bos) != (None, None) or all(file.index or file.table for file in files.files)
    arguments = options._replace(seq_len=options.window(files.tokens))._asdict()
    return Tokens(path, **arguments, positions=has_documents)


class TokenSurvey:
    """Reads every token and every entry of every index. Faulty files are added to `findings`."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.problems: list[str] = []
        self.tokens = 0
        self._formats: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()
        self._ids: list[int] = []  # These are the least and the greatest so far.
        self._separators: Counter[str] = Counter()

    def read_path(self, path: str, options: TokenOptions) -> None:
        """`Tokens` itself would stop at the first faulty file."""
        storage, separator = Storage(), parse_separator(options.eos, options.bos)
        found, open_one = find_token_files(storage, path, parse_dtype(options.dtype))
        files = []
        for stored in output.track(found, "Opening", len(found)):
            with self._blaming(stored):
                files.append(open_one(stored))
        self._read(storage, files, separator)
        self._findings.samples = max(self.tokens - 1, 0) // options.window(self.tokens)

    def read_within(self, dataset: Any) -> None:
        readers = [TokenReader(each) for each in datasets.innermost_of(dataset) if isinstance(each, Tokens)]
        for reader in {id(reader.files): reader for reader in readers}.values():  # A split's parts share their files.
            self._read(reader.files.storage, reader.files.files, reader.separator)

    def summary(self) -> dict[str, Any] | None:
        if not self._formats:
            return None
        return {
            "count": self.tokens,
            "formats": dict(self._formats.most_common()),
            "ids": {"min": self._ids[0], "max": self._ids[1]} if self._ids else None,
            "documents": {"count": self._lengths.total(), "length": spread(self._lengths)} if self._lengths else None,
            "separators": dict(self._separators),
        }

    def _read(self, storage: Storage, files: list[TokenFile], separator: Separator | None) -> None:
        def look(piece: tuple[TokenFile, int], _: threading.Event) -> tuple[int, int, int]:
            tokens = _tokens_of(storage, *piece)
            return int(tokens.min()), int(tokens.max()), len(separator.starts_in(tokens)) if separator else 0

        pieces = [(file, start) for file in files for start in range(0, file.tokens, _TOKENS_AT_A_TIME)]
        lowest: dict[str, int] = {}
        marks = 0
        for (file, _), (low, high, count) in output.track(as_finished(look, pieces), "Reading tokens", len(pieces)):
            self._ids, marks = [min([low, *self._ids]), max([high, *self._ids])], marks + count
            lowest[file.stored.url] = min(low, lowest.get(file.stored.url, 0))
        for file in files:
            with self._blaming(file.stored):
                self._note(storage, file)
                if (low := lowest.get(file.stored.url, 0)) < 0:
                    raise ConfigError(f"has the token {low}, and ids start at 0; check the dtype it was written with.")
        if separator is not None and pieces:
            self._separators[f"{separator.name}={separator.token}"] += marks
            if not marks:
                self.problems.append(f"{separator.name}={separator.token} is not among the tokens; check the id.")

    def _note(self, storage: Storage, file: TokenFile) -> None:
        if file.index or file.table:
            lengths, counts = np.unique(np.diff(file.bounds(storage)), return_counts=True)
            self._lengths.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
            if 0 in lengths:
                self._findings.note("has empty documents", file.stored.url)
        if file.tokens >= _SUSPECT_ZEROS and not _tokens_of(storage, file, file.tokens - _SUSPECT_ZEROS).any():
            self._findings.note("ends in zeros, as if it was never finished", file.stored.url)
        self._formats[f"{file.format} {file.dtype.name}"] += 1
        self.tokens += file.tokens

    @contextlib.contextmanager
    def _blaming(self, stored: StoredObject) -> Iterator[None]:
        try:
            yield
        except DtypeError:
            raise
        except ConfigError as error:
            cause = str(error).removeprefix(f"{stored.url} ").removeprefix("is ")
            self._findings.bad.append(BadEntry(None, stored.url, cause))


def _tokens_of(storage: Storage, file: TokenFile, start: int) -> Any:
    first, last = (file.offset + each * file.dtype.itemsize for each in (start, start + _TOKENS_AT_A_TIME))
    return np.frombuffer(storage.read(file.stored, first, min(last, file.stored.size)), file.dtype)
