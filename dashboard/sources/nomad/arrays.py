"""Splits a JSON array into batches of rows as it arrives, so that a long list is never held or parsed whole."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
import numpy as np

BATCH = 256 * 1024
LARGEST_ROW = 64 * 2**20
LARGEST_ARRAY = 8 * 2**30
MARKS = bytes(byte in b'"[]{}' for byte in range(256))
DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
decode_rows = msgspec.json.Decoder(list[msgspec.Raw] | None).decode


class Oversized(Exception):
    """The message says which limit the array passed."""


async def batches(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[msgspec.Raw]]:
    """Raises one of msgspec's errors unless the chunks add up to one whole array, or to Go's `null` for none."""
    unread, size, split_at, placeholders = bytearray(), 0, BATCH, 0
    async for chunk in chunks:
        unread += chunk
        size += len(chunk)
        if size > LARGEST_ARRAY:
            raise Oversized(f"it is larger than {LARGEST_ARRAY >> 30} GB")
        if len(unread) < split_at:
            continue
        if end := end_of_last_row(unread):
            yield (decode_rows(unread[:end] + b"]") or [])[placeholders:]
            # A placeholder stands for the rows that have gone, so that what remains is still the start of an array.
            unread[:end], placeholders = b"[null", 1
        elif len(unread) > LARGEST_ROW:
            raise Oversized(f"a row is larger than {LARGEST_ROW >> 20} MB")
        # Doubling keeps a very long row from being scanned again for every chunk.
        split_at = min(max(BATCH, 2 * len(unread)), LARGEST_ROW + 1)
        await asyncio.sleep(0)
    yield (decode_rows(unread) or [])[placeholders:]


def end_of_last_row(start_of_array: bytearray) -> int:
    """Returns the offset after the last object that closes directly inside the array, or 0 if none does."""
    unescaped = start_of_array.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    offsets = np.flatnonzero(np.frombuffer(unescaped.translate(MARKS), np.bool_))
    marks = np.frombuffer(unescaped, np.uint8)[offsets]
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    changes = DEPTH_CHANGES[marks] * ~in_string
    ends = offsets[(changes < 0) & (np.cumsum(changes, dtype=np.int32) == 1)]
    return int(ends[-1]) + 1 if len(ends) else 0
