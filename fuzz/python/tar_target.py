"""Any bytes as a shard: a ConfigError, or an index that places each member where Python's `tarfile` finds one."""

import io
import tarfile

from feedline.errors import ConfigError
from feedline.sources.tars.format import PAGE_SAMPLES, members_in
from feedline.sources.tars.scanning import scan
from feedline.storage import Storage


def archive(members, kind=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=kind) as tar:
        for name, data, *sort in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = len(data), sort[0] if sort else tarfile.REGTYPE
            tar.addfile(info, io.BytesIO(data))
        length = tar.offset + 1024
    return file.getvalue()[:length]


def seeds():
    for kind in tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        yield archive([("a.txt", b"text"), ("a.cls", b"7")], kind)
        yield archive([("a.txt", b"text"), ("b.cls", b"1"), ("a.cls", b"7.0"), ("b.cls", b"2")], kind)
        yield archive([("é" * 40 + "/" + "b" * 60 + ".bin", bytes(range(256)) * 5)], kind)
        yield archive([("d", b"", tarfile.DIRTYPE), ("d/l.txt", b"", tarfile.SYMTYPE), ("d/e.txt", b"")], kind)


def _with_checksums(data):
    """Chance alone would hardly ever get a changed header past its checksum."""
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 154 : start + 156] == b"\0 ":
            total = sum(data[start : start + 148]) + 8 * ord(" ") + sum(data[start + 156 : start + 512])
            data[start + 148 : start + 154] = b"%06o" % total
    return bytes(data)


def _tarfiles_places(data):
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            members = tar.getmembers()
            is_plain = data[tar.offset : tar.offset + 512] == bytes(512) and not any(each.sparse for each in members)
    except Exception:
        return None
    return {(each.offset_data, each.size) for each in members if each.isreg()} if is_plain else None


def check(data, scratch):
    """Whether the input was accepted."""
    data, storage = _with_checksums(data), Storage(None, 0)
    (scratch / "shard.tar").write_bytes(data)
    try:
        summary, pages, _ = scan(storage, storage.find(str(scratch / "shard.tar")))
    except ConfigError:
        return False
    theirs = _tarfiles_places(data)
    starts = []
    for sample in range(summary.samples):
        page = pages[sample // PAGE_SAMPLES * summary.page_bytes :]
        members = members_in(page, sample % PAGE_SAMPLES)
        starts += [member.start for member in members]
        for member in members:
            start = member.start + member.header_bytes
            assert start + member.size <= summary.end <= len(data)
            assert member.is_sparse or theirs is None or (start, member.size) in theirs
    assert len(starts) == len(set(starts))  # No member is in two samples.
    return True
