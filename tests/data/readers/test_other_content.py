"""Bytes that are something else are never taken for text or for ids, and the advice works."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from support import tokens

from data import CorpusError
from data.readers import signatures, token_checks
from data.reading import Reading

IDS = np.random.default_rng(0).integers(1, 50257, 600)
TABLE = pyarrow.table({"input_ids": IDS})
POINTER = (
    f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 4000\n".encode()
)
PAGE = b"\n<!DOCTYPE html>\n<html><body>Access denied</body></html>\n"
LINES = b'{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}\n'


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def arrow(new_writer):
    def write(out):
        with new_writer(out, TABLE.schema) as writer:
            writer.write_table(TABLE)

    return written(write)


def write_tar(out):
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("notes.txt"))


def write_zip(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("notes.txt", "some text")


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table documents (text)")
    return connection.serialize()


def npy(values, dtype="<u2"):
    return written(lambda out: np.save(out, np.array(values, dtype)))


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


CONTAINERS = [
    ("an Arrow file", arrow(pyarrow.ipc.new_file)),
    ("an Arrow file", arrow(pyarrow.ipc.new_stream)),
    (r"NumPy arrays \(.npz\)", written(lambda out: np.savez(out, ids=IDS))),
    ("a zip archive", written(write_zip)),
    ("a tar archive", written(write_tar)),
    ("torch.save", written(lambda out: torch.save(torch.tensor(IDS), out))),
    ("torch.save", written(lambda out: torch.save(1, out, _use_new_zipfile_serialization=False))),
    *(("a pickle", pickle.dumps(x, n)) for x in (IDS, IDS.tolist()) for n in (2, 3, 4, 5)),
    ("safetensors", safetensors.numpy.save({"ids": IDS})),
    ("HDF5", b"\x89HDF\r\n\x1a\n" + bytes(100)),
    ("SQLite", database()),
    ("a Megatron index", b"MMIDIDX\0\0" + bytes(101)),
    ("Git LFS", POINTER),
    ("HTML", PAGE),
]


@pytest.mark.parametrize(("name", "content"), CONTAINERS, ids=range(len(CONTAINERS)))
def test_a_container_is_named_under_any_suffix(prepare, tmp_path, name, content):
    for file, source, settings in [
        ("a.txt", "text", {}),
        ("a.jsonl", "text", {}),
        ("a.parquet", "text", {}),
        ("a.bin", "tokens", {}),
        ("a", "tokens", {"format": "uint32"}),
    ]:
        (tmp_path / file).write_bytes(content)
        with pytest.raises(CorpusError, match=name):
            prepare(tmp_path / file, source, **settings)
    (tmp_path / "packed.gz").write_bytes(gzip.compress(content))
    with pytest.raises(CorpusError, match=name):
        prepare(tmp_path / "packed.gz")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((f"b.{suffix}", "text") for suffix in ("md", "zip", "csv.gz", "txt.xz")),
        *((f"b.{suffix}", "tokens") for suffix in ("npy", "ds", "bin.zst")),
        ("a.idx", "tokens"),
        ("b.parquet", "hub"),
    ],
)
def test_a_git_lfs_pointer_among_good_files_is_refused(prepare, tmp_path, name, source):
    good = {"a.bin": IDS.astype("<u2").tobytes()} if source == "tokens" else {"a.txt": b"text"}
    with pytest.raises(CorpusError, match=f"{name} .* Git LFS .* `git lfs pull`"):
        prepare(fill(tmp_path / "in", good | {name: POINTER}), source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(IDS), "a NumPy array"),
        (struct.pack("<3i", 20240520, 1, 600).ljust(1024, b"\0") + npy(IDS)[128:], "of llm.c"),
        ((IDS | 0x0101).astype("<u2").tobytes(), "is binary"),  # it has no NUL byte
    ],
    ids=["npy", "llm.c", "bare"],
)
def test_ids_are_not_text(prepare, tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(CorpusError, match=f"{message}.* data=tokens"):
        prepare(tmp_path / "a")
    assert prepare(tmp_path / "a", "tokens").tokens == 600


@pytest.mark.parametrize(
    ("name", "content", "file_format"),
    [
        ("dump-2024-01.gz", gzip.compress(LINES), "json"),
        ("dump.en.xz", lzma.compress(LINES), "json"),
        ("a.jsonl.old", LINES, "json"),
        ("part-00000", LINES.decode().encode("utf-16"), "json"),
        ("a.txt", json.dumps([{"text": "a"}, {"text": "b"}], indent=1).encode(), "json"),
        ("export.bz2", bz2.compress(b"id;text\r\n1;a\r\n2;b\r\n"), "csv"),
        ("c4.00000-of-01024", LINES.replace(b"1", b'"' + b"long" * 2000 + b'"'), "json"),
        ("mongo.dump", LINES.replace(b"{", b"{ "), "json"),
        ("a.json.old", b'[{"text": "a"}, {"text": "b"}]', "json"),
        ("a.csv.old", b"id,text\n1,a\n2,b\n", "csv"),
    ],
    ids=range(10),
)
def test_records_are_not_plain_text_unless_asked(prepare, tmp_path, name, content, file_format):
    (tmp_path / name).write_bytes(content)
    advice = f"add data.format={file_format}.* add data.format=text"
    with pytest.raises(CorpusError, match=advice):
        prepare(tmp_path / name)
    assert tokens(prepare(tmp_path / name, format=file_format)) == [97, 256, 98, 256]
    assert tokens(prepare(tmp_path / name, format="text")).count(256) == 1


def test_text_that_only_resembles_something_else_stays_text(prepare, tmp_path):
    files = {
        "a.html": PAGE,
        "b.ipynb": b'{\n "cells": []\n}\n',
        "c.txt": b"PAR1 is a receptor.\n",
        "d.txt": b"Hello, text, and all\n",
        "e.txt": b"[1] A footnote.\n",
        "f.log": b"\x1b[31mred\x1b[0m caf\xe9\n" * 20,
        "g.txt": b"GIF89a is a format.\n",
        "h.js.map": b'{"version": 3, "mappings": "' + b"AAAA," * 2000 + b'"}\n',
    }
    expected = [token for content in files.values() for token in (*content, 256)]
    assert tokens(prepare(fill(tmp_path / "in", files))) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (written(lambda out: pyarrow.parquet.write_table(TABLE, out)), "it is Parquet"),
        (lzma.compress(IDS.tobytes()), "compressed with xz"),
        (bz2.compress(IDS.tobytes()), "compressed with bzip2"),
        (pyarrow.compress(IDS.tobytes(), "zstd", asbytes=True), "compressed with zstd"),
        ("Un café noir. ".encode("cp1252") * 40, "it is text"),
        ("Some text. ".encode("utf-16") * 40, "it is text"),
        ((IDS + 262_144).astype("<u4").tobytes(), "looks like uint32"),
    ],
    ids=range(7),
)
def test_what_is_not_uint16_is_refused(prepare, tmp_path, content, message):
    with pytest.raises(CorpusError, match=message):
        prepare(fill(tmp_path / "in", {"a.bin": content}), "tokens")


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
def test_other_bare_dtypes_are_refused_with_a_way_to_convert_them(
    prepare, tmp_path, monkeypatch, dtype
):
    monkeypatch.chdir(tmp_path)
    IDS.astype(dtype).tofile("a.bin")
    with pytest.raises(CorpusError, match=f"look like {dtype}") as refusal:
        prepare("a.bin", "tokens", format="uint32")
    exec(str(refusal.value).partition("with a header: ")[2], {"numpy": np, "FILE": "a.bin"})
    assert tokens(prepare("ids.npy", "tokens")) == IDS.tolist()


def test_bare_ids_of_one_byte_are_not_read_in_pairs(prepare, tmp_path):
    (IDS % 65).astype("u1").tofile(tmp_path / "a.bin")
    with pytest.raises(CorpusError, match=r"look like uint8.* add data\.format=uint16"):
        prepare(tmp_path / "a.bin", "tokens")
    assert prepare(tmp_path / "a.bin", "tokens", format="uint16").tokens == 300


@pytest.mark.parametrize("vocab_size", [3, 17, 65, 257, 32000, 50257, 65536])
def test_real_ids_pass_the_checks(tmp_path, vocab_size):
    generator = np.random.default_rng(vocab_size)
    for _ in range(30):
        for ids in generator.integers(vocab_size, size=2048), generator.zipf(1.2, 2048):
            head = (ids % vocab_size).astype("<u2").tobytes()
            assert signatures.kind_of(head) is None
            token_checks.check_bare_file(tmp_path / "a.bin", head, "auto", Reading())


def test_the_assumed_width_is_printed_and_a_wrong_one_is_explained(prepare, tmp_path, caplog):
    caplog.set_level("INFO", "data")
    folder = fill(tmp_path / "in", {"a.bin": IDS.astype("<u2").tobytes()})
    with pytest.raises(CorpusError, match=r"set data\.format=uint16"):
        prepare(folder, "tokens", format="uint32")
    assert tokens(prepare(folder, "tokens")) == IDS.tolist()
    assert "no header in a.bin: assuming uint16 ids" in caplog.text


def test_arrays_that_are_named_as_something_else_are_left_out(prepare, tmp_path, caplog):
    caplog.set_level("INFO", "data")
    files = {
        "train_input_ids.npy": npy(IDS[:500]),
        "val_input_ids.npy": npy(IDS[500:]),
        "train_lengths.npy": npy([250, 250]),
        "val_offsets.bin": np.arange(0, 100, 10).tobytes(),
        "train_indexmap_doc_idx.npy": npy([3, 1, 2]),
    }
    corpus = prepare(fill(tmp_path / "in", files), "tokens")
    assert (tokens(corpus), corpus.held_out) == (IDS.tolist(), 100)
    assert "3 of the arrays are not token ids" in caplog.text


@pytest.mark.parametrize(
    ("values", "what"),
    [([1] * 590 + [0] * 10, "a mask"), (range(0, 601, 20), "offsets"), ([10, 30] * 15, "lengths")],
)
def test_such_arrays_under_other_names_are_refused(prepare, tmp_path, values, what):
    folder = fill(tmp_path / "in", {"x.npy": npy(IDS), "y.npy": npy(values)})
    with pytest.raises(CorpusError, match=f"y.npy does not look like token ids: .* as {what}"):
        prepare(folder, "tokens")
    assert tokens(prepare(folder / "x*", "tokens")) == IDS.tolist()


def test_a_folder_with_no_token_file_names_what_it_has(prepare, tmp_path):
    files = {"README": b"Ids.", "ids.npz": written(lambda out: np.savez(out, ids=IDS))}
    with pytest.raises(CorpusError, match=r"ids\.npz .* NumPy arrays"):
        prepare(fill(tmp_path / "in", files), "tokens")


@pytest.mark.parametrize(
    ("dtype", "beside"),
    [
        ("<u2", {}),
        ("<u2", {"index": struct.pack("<2Q", 100, 300)}),
        ("<u4", {"index": struct.pack("<2Q", 100, 300)}),
        ("<u4", {"metadata": b"owner/name|4\n300\n300 T"}),
        ("<u2", {"metadata": b"gpt2\n300\n300 T"}),
    ],
)
def test_the_shards_of_datatrove(prepare, tmp_path, dtype, beside):
    files = {"all.ds.metadata": b"owner/name|2\n600\n600 T"}
    for number, ids in enumerate(np.split(IDS, 2)):
        files[f"{number}_all.ds"] = ids.astype(dtype).tobytes()
        files |= {f"{number}_all.ds.{suffix}": content for suffix, content in beside.items()}
    folder = fill(tmp_path / "in", files)
    assert tokens(prepare(folder, "tokens")) == IDS.tolist()
    if beside:
        fill(folder, {"1_all.ds": files["1_all.ds"][:-4]})
        with pytest.raises(CorpusError, match="cut short"):
            prepare(folder, "tokens")
