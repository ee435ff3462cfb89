"""Decompresses gzip within limits.

Python's GzipFile reads padding and headers byte by byte, and any number of members.
"""

import zlib

from dashboard.sources.pushed.parsing import LARGEST_BODY, BodyOverLimit

MOST_MEMBERS = 100_000
MOST_FILLER = 4 * 2**20
STEP = 4096  # zlib copies whatever follows a member's end, so it is given little at a time.


def gunzip(zipped: bytes) -> bytes:
    """Returns the contents of all members, cut off just past the largest body. Bad data raises `zlib.error`."""
    body, member = bytearray(), None
    position = members = filler = 0
    while position < len(zipped) and len(body) <= LARGEST_BODY:
        piece, before = zipped[position : position + STEP], len(body)
        if member is None and members and piece[0] == 0:
            rest = piece.lstrip(b"\0")
        else:
            if member is None:
                member, members = zlib.decompressobj(16 + zlib.MAX_WBITS), members + 1
            body += member.decompress(piece, LARGEST_BODY + 1 - before)
            rest, member = member.unused_data, None if member.eof else member
        position += len(piece) - len(rest)
        filler += max(len(piece) - len(rest) - (len(body) - before), 0)
        if members > MOST_MEMBERS:
            raise BodyOverLimit(f"The body has more than {MOST_MEMBERS:,} gzip members. Compress it in one piece.")
        if filler > MOST_FILLER:
            raise BodyOverLimit(
                f"The body has more than {MOST_FILLER >> 20} MB of gzip padding, headers or empty blocks."
            )
    if member and len(body) <= LARGEST_BODY:
        raise zlib.error("it ends in the middle of a member")
    return bytes(body)
