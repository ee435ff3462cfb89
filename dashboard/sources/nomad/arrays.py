"""Splits a JSON array into batches of rows as it arrives, so that a long list is never held or parsed whole."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
import numpy as np

BATCH = 256 * 1024
MAX_ROW_BYTES = 64 * 2**20
MAX_ARRAY_BYTES = 8 * 2**30
MARKS = bytes(byte in b'"[]{}' for byte in range(256))
DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
decode_rows = msgspec.json.Decoder(list[msgspec.Raw] | None).decode


class ArrayTooLarge(Exception):
    """The message says which limit the array passed."""


async def batches(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[msgspec.Raw]]:
    """Yields batches of rows. It raises a msgspec error unless the chunks form one whole array or Go's `null`."""
    unread, size, split_at, placeholders = bytearray(), 0, BATCH, 0
    async for chunk in chunks:
        unread += chunk
        size += len(chunk)
        if size > MAX_ARRAY_BYTES:
            raise ArrayTooLarge(f"it is larger than {MAX_ARRAY_BYTES >> 30} GB")
        if len(unread) < split_at:
            continue
        if end := end_of_last_row(unread):
            yield (decode_rows(unread[:end] + b"]") or [])[placeholders:]
            # A placeholder replaces the rows already yielded, so that the buffer still begins like an array.
            unread[:end], placeholders = b"[null", 1
        elif len(unread) > MAX_ROW_BYTES:
            raise ArrayTooLarge(f"a row is larger than {MAX_ROW_BYTES >> 20} MB")
        # Doubling keeps a very long row from being scanned again for every chunk.
        split_at = min(max(BATCH, 2 * len(unread)), MAX_ROW_BYTES + 1)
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
