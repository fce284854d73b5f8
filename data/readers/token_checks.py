"""Refuses numbers that are unlikely to be token ids, by a look at the start of each file."""

import codecs
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from data.config import CorpusError
from data.ids import Ids
from data.readers import signatures
from data.reading import Reading
from data.shard import Shard

log = logging.getLogger(__name__)

_LARGEST_LIKELY_ID = 1 << 20
_IGNORED_LABEL = -100
_MIN_VALUES = 8  # fewer say nothing
_SAMPLE_TOKENS = 2048
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x1a]")
_WIDE_TEXT_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def check_bare_file(file: Path, head: bytes, given_dtype: str, reading: Reading) -> None:
    """Refuse a file with no header that looks like something other than ids of the given dtype.

    Any bytes can be read as uint16 without an error, so nothing later would notice.
    """
    if reading.checks_content and (kind := signatures.kind_of(head)):
        raise signatures.refusal(file, kind, "tokens")
    if _is_utf8_text(head) or (reading.checks_content and _is_other_text(head, given_dtype)):
        raise CorpusError(f"{file} holds no tokens: it is text, for which there is data=text")
    if reading.checks_content and (dtype := _unsupported_dtype(head)):
        raise CorpusError(_how_to_convert(file, dtype))
    if given_dtype != "auto":
        return
    if reading.checks_content and _looks_like_uint8(head):
        raise CorpusError(f"{_how_to_convert(file, 'uint8')}. If not, add data.format=uint16")
    if _looks_like_uint32(head) or (reading.checks_content and _looks_like_int32(head)):
        raise CorpusError(
            f"{file} has no header, and looks like uint32, because every second uint16 is tiny. "
            "Add data.format=uint16 or uint32, to say which it is"
        )
    if file.suffix == ".npy":
        raise CorpusError(
            f"{file} has no header, and may not be uint16. Add data.format=uint16 or uint32"
        )


def _how_to_convert(file: Path, dtype: str) -> str:
    return (
        f"{file} has no header, and its numbers look like {dtype}. If they are such ids, save them "
        f"with a header: numpy.save('ids.npy', numpy.fromfile(FILE, '{dtype}').astype('i4'))"
    )


def _is_utf8_text(head: bytes) -> bool:
    """Return whether the bytes are valid UTF-8 with none of the control characters 0 to 8."""
    text = head.decode(errors="replace")[:-1]  # the last character may be cut in half
    return len(head) > 16 and not re.search("[\0-\x08\ufffd]", text)


def _is_other_text(head: bytes, given_dtype: str) -> bool:
    """Return whether this is text in another encoding. Real ids have many control bytes."""
    if given_dtype == "auto" and head.startswith(_WIDE_TEXT_MARKS):
        return True
    has_spaces = b" " in head or b"\n" in head
    return len(head) >= 256 and has_spaces and not _CONTROL_BYTES.search(head)


def _as_likely_ids(head: bytes, dtype: str) -> Ids | None:
    """Return the numbers of that dtype, if they could be ids. Two narrower ids make a huge one."""
    width = np.dtype(dtype).itemsize
    values = np.frombuffer(head, np.dtype(dtype).newbyteorder("<"), len(head) // width)
    if not np.isfinite(values).all() or np.count_nonzero(values) < _MIN_VALUES:
        return None
    is_in_range = values.min() >= _IGNORED_LABEL and values.max() < _LARGEST_LIKELY_ID
    return values if is_in_range and (values == np.round(values)).all() else None


def _unsupported_dtype(head: bytes) -> str | None:
    dtypes = ("int64", "float64", "float32")
    return next((dtype for dtype in dtypes if _as_likely_ids(head, dtype) is not None), None)


def _looks_like_uint8(head: bytes) -> bool:
    """Return whether these are small ids of one byte each, such as those of an alphabet.

    Among uint16 ids above 255, the lower bytes would take all values up to 255.
    """
    in_both_halves = set(head[::2]) & set(head[1::2])
    return len(head) >= 256 and len(in_both_halves) >= 16 and max(head) < 192


def _looks_like_int32(head: bytes) -> bool:
    """Like `_looks_like_uint32`, for ids up to 2^20.

    The uint16 ids of a tiny vocabulary would pass for those, so most lower halves must be large.
    """
    values = _as_likely_ids(head, "int32")
    return values is not None and bool(np.median(values & 0xFFFF) >= 64)


def _looks_like_uint32(head: bytes) -> bool:
    """Return whether every second uint16 is tiny, as the upper half of a uint32 token id is."""
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
    lower, upper = halves[::2], halves[1::2]
    return bool(len(halves) > 16 and upper.max() < 4 and lower.max() >= 4)


def check_arrays(shards: Sequence[Shard]) -> None:
    """Refuse a mask, offsets or lengths that lie beside ids. If all files look so, only warn."""
    sizes = {shard.tokens for shard in shards}
    total = sum(shard.tokens for shard in shards)
    suspects = {shard: what for shard in shards if (what := _other_array(shard, sizes, total))}
    for shard, what in suspects.items():
        problem = f"{shard.path} does not look like token ids: {what}"
        if len(suspects) == len(shards):
            log.warning("%s", problem)
            return
        raise CorpusError(f"{problem}. Move it away, or name the ids with a glob in data.path")


def _other_array(shard: Shard, sizes: set[int], total: int) -> str | None:
    """Say what the numbers look like, if that is not ids. `sizes` are those of all the files."""
    if shard.tokens < _MIN_VALUES:
        return None
    sample = shard.read(0, min(shard.tokens, _SAMPLE_TOKENS))
    if sample.min() >= 0 and sample.max() <= 1:
        return "it begins with only 0 and 1, as a mask does"
    if sample[0] < sample[-1] and (sample[:-1] <= sample[1:]).all():
        return "its first numbers only rise, as offsets do"
    may_add_up = sample.mean() * shard.tokens <= 2 * total  # so a large file of ids is not read
    if may_add_up and len(sizes) > 1 and sample.min() > 0:
        added = sum(int(chunk.sum(dtype=np.int64)) for chunk in shard.chunks())
        if added in sizes or added == total - shard.tokens:
            return "its numbers add up to the number of ids beside it, as lengths do"
    return None


def largest_id(chunks: Iterable[Ids], place: str, vocab_size: int, explanation: str) -> int:
    """Return the largest id. Refuses one outside `range(vocab_size)`, with the explanation."""
    largest = 0
    position = 0
    for chunk in chunks:
        largest = max(largest, int(chunk.max()))
        if largest >= vocab_size or chunk.min() < 0:
            first_bad = int(np.argmax((chunk < 0) | (chunk >= vocab_size)))
            if chunk[first_bad] < 0:
                explanation = "any vocabulary. Labels have negative numbers; give the input ids"
            raise CorpusError(
                f"{place}, token {position + first_bad:,}: {chunk[first_bad]} is none of "
                f"the {vocab_size:,} ids of {explanation}"
            )
        position += len(chunk)
    return largest
