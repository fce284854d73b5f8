"""Recognises the token files of nanoGPT, llm.c, NumPy, Megatron and datatrove."""

import re
import struct
from pathlib import Path

import numpy as np

from data.config import CorpusError
from data.readers import signatures, token_checks
from data.readers.opening import raw_head
from data.reading import Reading
from data.shard import Shard

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLMC_OTHER_FILES = {20240522: "evaluation", 20240326: "model", 20240328: "tokenizer"}
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The tokenizer's name, perhaps the bytes in an id, and on the next line the number of tokens.
_DATATROVE_METADATA = re.compile(r".*?(?:\|(?P<width>[24]))?\r?\n(?P<tokens>\d+)\s")
# Compressed files are included so that they are refused, and not silently left out.
_TOKEN_FILE_NAME = re.compile(r"\.(bin|npy|ds)(\.(gz|gzip|zst|zstd|xz|bz2))?$")
_TOKEN_FILE_NAME_IN_VERSION_1 = re.compile(r"\.(bin|npy)(\.gz|\.zst)?$")


def may_hold_tokens(file: Path, reading: Reading) -> bool:
    """Return whether a file that lies among others has a token file's name or header."""
    name = _TOKEN_FILE_NAME if reading.reads_datatrove else _TOKEN_FILE_NAME_IN_VERSION_1
    if name.search(file.name.lower()):
        return True
    return signatures.kind_of(raw_head(file)) in (signatures.NUMPY, signatures.LLMC_TOKENS)


def with_stated_width(file: Path, reading: Reading) -> Shard | None:
    """Describe a file whose header or index gives the width of its ids. Returns None for others."""
    head = raw_head(file)
    kind = signatures.kind_of(head)
    if kind is signatures.NUMPY:
        return _numpy_shard(file)
    if kind is signatures.LLMC_TOKENS:
        return _llmc_shard(file, head)
    signatures.refuse_placeholder(file)
    if file.suffix == ".bin" and file.with_suffix(".idx").exists():
        return _megatron_shard(file, file.with_suffix(".idx"))
    if file.suffix == ".ds" and reading.reads_datatrove:
        return _datatrove_shard(file)
    return None


def without_header(file: Path, given_dtype: str, reading: Reading) -> Shard:
    """Describe a file of bare ids. They have `data.format`, or else nanoGPT's uint16."""
    head = raw_head(file)
    token_checks.check_bare_file(file, head, given_dtype, reading)
    return _shard(file, "<u2" if given_dtype == "auto" else given_dtype)


def is_no_corpus(file: Path, reading: Reading, is_only_file: bool) -> bool:
    """Return whether a file is one of those that llm.c and Megatron keep beside their tokens."""
    head = raw_head(file)
    magic = int.from_bytes(head[:4], "little")
    if magic in _LLMC_OTHER_FILES and is_only_file:
        raise CorpusError(f"{file} is llm.c's {_LLMC_OTHER_FILES[magic]} file, and holds no corpus")
    if reading.checks_content and not is_only_file:
        return signatures.kind_of(head) in (signatures.LLMC_OTHER, signatures.MEGATRON_INDEX)
    return magic in _LLMC_OTHER_FILES or head.startswith(_MEGATRON_MAGIC)


def _shard(file: Path, dtype: str, offset: int = 0, tokens: int | None = None) -> Shard:
    """Describe a file after checking its size. By default, `tokens` follows from that size."""
    status = file.stat()
    width = np.dtype(dtype).itemsize
    if tokens is None:
        tokens = (status.st_size + width - 1) // width  # a partial last token fails the check
    expected_bytes = offset + tokens * width
    if status.st_size != expected_bytes:
        raise CorpusError(
            f"{file} has {status.st_size:,} bytes, and its {tokens:,} tokens of "
            f"{np.dtype(dtype).name} need {expected_bytes:,}. Was it cut short?"
        )
    return Shard(str(file.resolve()), np.dtype(dtype).str, tokens, offset, status.st_mtime_ns)


def _llmc_shard(file: Path, head: bytes) -> Shard:
    magic, version, tokens = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) not in _LLMC_DTYPES:
        raise CorpusError(f"{file} is llm.c's, but of version {version}, which ftgpt does not read")
    return _shard(file, _LLMC_DTYPES[magic, version], _LLMC_HEADER_BYTES, tokens)


def _numpy_shard(file: Path) -> Shard:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # parsing a damaged header can raise almost any exception
        raise CorpusError(f"{file} is not a complete array of numbers: {error}") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran order"
        raise CorpusError(f"{file} holds {array.dtype}{order}, and tokens are integers in C order")
    return _shard(file, array.dtype.str, array.offset, array.size)


def _megatron_shard(file: Path, index: Path) -> Shard:
    """Take only the dtype and the token count from the index. The stream ignores document ends."""
    signatures.refuse_placeholder(index)
    try:
        with index.open("rb") as handle:
            header = handle.read(_MEGATRON_HEADER.size)
        magic, version, dtype_code, sequences, _ = _MEGATRON_HEADER.unpack(header)
        if magic != _MEGATRON_MAGIC or version != 1 or dtype_code not in _MEGATRON_DTYPES:
            raise ValueError("its header is not that of version 1 with integer tokens")
        lengths = np.memmap(index, "<i4", "r", _MEGATRON_HEADER.size, (sequences,))
    except (ValueError, OverflowError, struct.error) as error:
        raise CorpusError(f"{index} is not a complete Megatron index: {error}") from error
    return _shard(file, _MEGATRON_DTYPES[dtype_code], tokens=int(lengths.sum(dtype=np.int64)))


def _datatrove_shard(file: Path) -> Shard | None:
    """Take the width from the `.metadata` or the `.index` file. Returns None if neither has it."""
    metadata, index = Path(f"{file}.metadata"), Path(f"{file}.index")
    size = file.stat().st_size
    if metadata.exists():
        signatures.refuse_placeholder(metadata)
        stated = _DATATROVE_METADATA.match(raw_head(metadata).decode(errors="replace") + "\n")
        if not stated:
            raise CorpusError(f"{metadata} lacks the number of tokens. Restore it, or delete it")
        tokens = int(stated["tokens"])
        width = stated["width"] or (4 if size > 2 * tokens else 2)
        return _shard(file, f"<u{width}", tokens=tokens)
    if not index.exists() or not index.stat().st_size:
        return None
    signatures.refuse_placeholder(index)
    if index.stat().st_size % 8:
        raise CorpusError(f"{index} is not a complete datatrove index. Restore it, or delete it")
    tokens = int(np.memmap(index, "<u8", "r")[-1])  # it lists where each document ends
    return _shard(file, "<u4" if size > 2 * tokens else "<u2", tokens=tokens)
