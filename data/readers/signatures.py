"""Names a file that is neither text nor bare token ids, by its first bytes.

Any bytes can be read as ids, and most can be read as text, so no later error would show the
mistake. Each pattern is long enough that real text and real ids do not begin with it by chance.
"""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from data.config import CorpusError
from data.readers.opening import PZSTD_MAGIC, raw_head


class Kind(NamedTuple):
    """A kind of file: how it begins, what a message calls it, and what the user can do."""

    start: bytes  # a regular expression
    name: str
    advice: str


def _llmc(*magic_numbers: int) -> bytes:
    return b"|".join(re.escape(struct.pack("<i", number)) for number in magic_numbers)


_UNPACK = "Unpack it first"
_CONVERT = "Save its text as JSON Lines for data=text, or its ids with numpy.save for data=tokens"
_NO_UNPICKLING = f"ftgpt unpickles nothing. {_CONVERT}"
_AS_TOKENS = "If it holds ids, use data=tokens"
_NO_CORPUS = "It holds no corpus, so leave it out of data.path"

LFS_POINTER = Kind(
    rb"(?:\xef\xbb\xbf)?version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n",
    "a Git LFS pointer",
    "Run `git lfs pull` in its repository, to fetch the file that it stands for",
)
GZIP = Kind(rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK)
ZSTD = Kind(rb"\x28\xb5\x2f\xfd|" + re.escape(PZSTD_MAGIC), "compressed with zstd", _UNPACK)
XZ = Kind(rb"\xfd7zXZ\0", "compressed with xz", _UNPACK)
BZIP2 = Kind(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)", "compressed with bzip2", _UNPACK)
PARQUET = Kind(
    rb"PAR1\x15",
    "Parquet",
    "For its text, use data=text data.format=auto. For its ids, load it with `datasets`, call "
    "save_to_disk, and give that folder to data=tokens",
)
ARROW = Kind(
    rb"ARROW1\0\0|\xff{4}..[\0-\x0f]\0.\0\0\0",
    "an Arrow file",
    "Give data.path the whole folder that save_to_disk wrote. If there is none, load the file with "
    "`datasets`, and call save_to_disk",
)
NUMPY = Kind(rb"\x93NUMPY", "a NumPy array", _AS_TOKENS)
LLMC_TOKENS = Kind(_llmc(20240520, 20240801), "a token file of llm.c", _AS_TOKENS)
MEGATRON_INDEX = Kind(
    rb"MMIDIDX\0\0", "a Megatron index", "Use data=tokens, with its .bin file beside it"
)
LLMC_OTHER = Kind(
    _llmc(20240326, 20240327, 20240328, 20240522, 20240527, 20240803),
    "a model, tokenizer or evaluation file of llm.c",
    _NO_CORPUS,
)
_KINDS = (
    *(LFS_POINTER, GZIP, ZSTD, XZ, BZIP2, PARQUET, ARROW, NUMPY),
    *(LLMC_TOKENS, LLMC_OTHER, MEGATRON_INDEX),
    Kind(rb"/annex/objects/\w+-s\d", "a git-annex pointer", "Run `git annex get` on it"),
    Kind(rb"PK\x03\x04.{26}[^\0]*?/data\.pkl", "a zip archive from torch.save", _NO_UNPICKLING),
    Kind(rb"PK\x03\x04.{26}[^\0]*?\.npy", "a zip archive of NumPy arrays (.npz)", _UNPACK),
    Kind(rb"PK\x03\x04.{26}[^\0]*?\.xml", "an office document", "Save it as text or CSV"),
    Kind(rb"PK(?:\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    Kind(rb".{257}ustar(?:\0|  \0)", "a tar archive", _UNPACK),
    Kind(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    Kind(rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    Kind(rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    Kind(rb"\x80\x02\x8a\nl\xfc\x9c", "a pickle from torch.save", _NO_UNPICKLING),
    Kind(rb"\x80[\x02\x03](?:[\]}]q\0|c[\w.]+\n\w+\n)", "a pickle", _NO_UNPICKLING),
    Kind(rb"\x80[\x04\x05]\x95.{4}\0{4}", "a pickle", _NO_UNPICKLING),
    Kind(rb'.{4}\0{4}\{ ?"[ -~]{3}', "a safetensors file", _CONVERT),
    Kind(rb"\x89HDF\r\n", "an HDF5 file", _CONVERT),
    Kind(rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    Kind(rb".{8}DUCK.\0{7}", "a DuckDB database", _CONVERT),
    Kind(rb"Obj\x01.{0,64}avro\.", "an Avro file", _CONVERT),
    Kind(rb"LITPKDS\x01", "a packed dataset of Lit-GPT", _CONVERT),
    Kind(rb"GGUF.\0\0\0", "a GGUF model", _NO_CORPUS),
    Kind(rb"%PDF-\d\.\d\s", "a PDF", "Extract its text, or leave it out of data.path"),
    Kind(rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0\xe1]|GIF8[79]a.{0,8}\0", "an image", _NO_CORPUS),
)
_ANY_KIND = re.compile(b"|".join(b"(" + kind.start + b")" for kind in _KINDS), re.DOTALL)
# What a server sends in place of a file: an HTML page, or an object store's error in XML.
_WEB_PAGE = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html[\s>]|head>|error>)",
    re.IGNORECASE | re.DOTALL,
)


def kind_of(head: bytes) -> Kind | None:
    """Return the kind of a file that begins with these bytes, or None if it is not known."""
    found = _ANY_KIND.match(head)
    return _KINDS[found.lastindex - 1] if found and found.lastindex else None


def refusal(file: Path, kind: Kind, wanted: str) -> CorpusError:
    """Return the error for a file that is of this kind, and is not the `wanted` thing."""
    return CorpusError(f"{file} cannot be read as {wanted}: it is {kind.name}. {kind.advice}")


def refuse_web_page(file: Path, start: str, advice: str = "") -> None:
    """Refuse a file whose text begins as a web page does."""
    if _WEB_PAGE.match(start):
        raise CorpusError(
            f"{file} is an HTML or XML page, such as a server sends for a failed download. "
            f"Download the file again{advice}"
        )


def refuse_placeholder(file: Path) -> None:
    """Refuse a binary file that was never fetched, because a pointer or a page is in its place."""
    head = raw_head(file)
    if kind_of(head) is LFS_POINTER:
        raise refusal(file, LFS_POINTER, "data")
    refuse_web_page(file, head.decode("utf-8-sig", "replace"))
