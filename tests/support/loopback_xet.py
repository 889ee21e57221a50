"""A Xet storage service for the loopback Hub, by the protocol's specification.

It rebuilds each uploaded file from its xorbs, and serves any stored file as one xorb of plain chunks.
"""

import itertools
import struct

import lz4.frame

CHUNK_HEADER, CHUNK_BYTES = 8, 1 << 16
PLAIN, GROUPED_LZ4 = 0, 2
RECORD, BOOKEND = 48, b"\xff" * 32
WITH_VERIFICATION, WITH_SHA256 = 1 << 31, 1 << 30


def hash_text(raw):
    return "".join(f"{part:016x}" for part in struct.unpack("<4Q", raw))


def chunks_of(xorb):
    chunks, at = [], 0
    while at < len(xorb) and xorb[at] == 0:  # A footer may follow, which begins with a letter.
        size, scheme = int.from_bytes(xorb[at + 1 : at + 4], "little"), xorb[at + 4]
        data = xorb[at + CHUNK_HEADER : at + CHUNK_HEADER + size]
        data = data if scheme == PLAIN else lz4.frame.decompress(data)
        chunks.append(ungrouped(data) if scheme == GROUPED_LZ4 else data)
        at += CHUNK_HEADER + size
    return chunks


def ungrouped(data):
    """Every fourth byte was put in a group of its own, which helps with floats."""
    plain, at = bytearray(len(data)), 0
    for lane in range(4):
        count = len(range(lane, len(data), 4))
        plain[lane::4] = data[at : at + count]
        at += count
    return bytes(plain)


def files_in(shard, xorbs):
    records = (shard[at : at + RECORD] for at in range(RECORD, len(shard), RECORD))
    while (header := next(records))[:32] != BOOKEND:
        flags, count = struct.unpack_from("<II", header, 32)
        terms = [struct.unpack("<32sIIII", next(records)) for _ in range(count)]
        list(itertools.islice(records, count * bool(flags & WITH_VERIFICATION) + bool(flags & WITH_SHA256)))
        yield b"".join(
            chunk for xorb, _, _, start, end in terms for chunk in xorbs[hash_text(xorb)][start:end]
        )


def as_xorb(data):
    pieces = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
    return b"".join((b"\0" + len(piece).to_bytes(3, "little")) * 2 + piece for piece in pieces)


def reconstruction(name, size, start, stop, url):
    """Of the bytes from `start` up to `stop`, in a file of that size."""
    first, last = start // CHUNK_BYTES, -(-min(stop, size) // CHUNK_BYTES)
    chunks, end = {"start": first, "end": last}, min(size, last * CHUNK_BYTES)
    stored = {"start": first * (CHUNK_BYTES + CHUNK_HEADER), "end": end + last * CHUNK_HEADER - 1}
    return {
        "offset_into_first_range": start % CHUNK_BYTES,
        "terms": [{"hash": name, "unpacked_length": end - first * CHUNK_BYTES, "range": chunks}],
        "fetch_info": {name: [{"range": chunks, "url": url, "url_range": stored}]},
    }
