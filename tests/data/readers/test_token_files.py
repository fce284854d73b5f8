"""The token files of nanoGPT, llm.c, NumPy and Megatron."""

import io
import struct

import numpy as np
import pytest
from support import tokens

import data
from data import CorpusError

IDS = [(n * 7919) % 50257 for n in range(100)]
WIDE = [*IDS, 128_255]  # the last id does not fit in uint16


def raw(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + raw(ids, dtype)


def npy(ids, dtype):
    out = io.BytesIO()
    np.save(out, np.array(ids, dtype))
    return out.getvalue()


def megatron(ids, code, dtype):
    index = struct.pack("<9sQBQQ2i", b"MMIDIDX", 1, code, 2, 3, 30, len(ids) - 30)
    index += struct.pack("<5q", 0, 30 * np.dtype(dtype).itemsize, 0, 1, 2)
    return {"a.bin": raw(ids, dtype), "a.idx": index}


@pytest.fixture
def opened(prepare, tmp_path):
    """Writes files into one folder, and prepares that folder or the given name inside it."""

    def opened(files, name="", **settings):
        folder = tmp_path / "val"  # the folder's name must not make its files validation files
        folder.mkdir(exist_ok=True)
        for file, content in files.items():
            (folder / file).write_bytes(content)
        return prepare(folder / name, "tokens", **settings)

    return opened


@pytest.mark.parametrize(
    ("files", "name", "ids"),
    [
        ({"a.bin": raw(IDS)}, "a.bin", IDS),
        ({"a.tokens": raw(IDS)}, "", IDS),
        ({"a.bin": llmc(IDS), "hellaswag.bin": llmc([1], 20240522)}, "", IDS),
        ({"a.npy": llmc(WIDE, 20240801, 7, "<u4")}, "", WIDE),
        ({"a.bin": npy(IDS, "<u2")}, "", IDS),
        ({"a.npy": npy(WIDE, ">u4")}, "", WIDE),
        ({"a.npy": npy([IDS[:50], IDS[50:]], "<i8")}, "", IDS),
        (megatron(IDS, 8, "<u2"), "", IDS),
        (megatron(WIDE, 4, "<i4"), "a", WIDE),
        (megatron(WIDE, 4, "<i4"), "a.idx", WIDE),
        ({"1.bin": llmc(IDS[:9]), "2.bin": b"", "3.npy": npy(IDS[9:], "<u4")}, "*", IDS),
    ],
)
def test_each_format_is_recognised_by_its_content_and_not_copied(opened, files, name, ids):
    corpus = opened(files, name)
    assert tokens(corpus) == ids
    assert corpus.read(7, 5).tolist() == ids[7:12]
    assert corpus.vocab_size == max(ids) + 1
    stored = {file.name for file in corpus.folder.iterdir()}
    assert stored == {"corpus.json", "tokenizer.json", corpus.block_hashes.path.name}


def test_a_validation_file_is_what_is_held_out(opened, caplog):
    caplog.set_level("INFO", "data")
    files = {"val.bin": raw(IDS[70:]), "train.bin": raw(IDS[:70]), "test.bin": raw([1, 2])}
    corpus = opened(files | {"meta.pkl": b"\x80\x04\x95 never loaded", "prepare.py": b"pass"})
    assert tokens(corpus) == IDS
    assert "leaving out meta.pkl, prepare.py, test.bin" in caplog.messages
    stream = data.Stream(corpus, data.DataConfig(shuffle=False), block_size=23, seed=0)
    assert stream.epoch_size == 3
    inputs, _ = stream.validation(9, 9).batch(0)
    assert inputs.tolist() == [IDS[70:93]]
    moved = opened({"val.bin": raw(IDS[60:]), "train.bin": raw(IDS[:60])})
    assert moved.fingerprint != corpus.fingerprint


def test_the_fingerprint_is_of_the_tokens_and_not_of_their_file(opened, prepare, tmp_path):
    (tmp_path / "text").write_text("some text")
    ours = prepare(tmp_path / "text")
    theirs = opened({"a.npy": npy(tokens(ours), "<i4")}, tokenizer="byte")
    assert theirs.fingerprint == ours.fingerprint
    assert theirs.tokenizer().decode(tokens(theirs)) == "some text"

    changed = opened({"a.npy": npy(tokens(ours)[::-1], "<i4")}, tokenizer="byte")
    assert changed.fingerprint != ours.fingerprint
    with pytest.raises(CorpusError, match="is damaged"):
        data.Corpus.open(theirs.folder)


def test_a_uint32_file_with_no_header_needs_data_format(opened):
    with pytest.raises(CorpusError, match=r"Add data\.format=uint16 or uint32"):
        opened({"a.bin": raw(WIDE, "<u4")})
    assert tokens(opened({}, format="uint32")) == WIDE


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": raw([1, 2, 257, 300])}, "token 2: 257 is none of the 257 ids of"),
        ({"a.npy": npy([1, -100], "<i4")}, "token 1: -100 is none"),
        ({"a.bin": raw(IDS)[:-1]}, "Was it cut short"),
        ({"a.bin": llmc(IDS)[:-2]}, "100 tokens of uint16 need 1,224"),
        ({"a.bin": llmc(IDS, version=2)}, "of version 2"),
        ({"a.bin": llmc(IDS, 20240326)}, "llm.c's model file"),
        ({"a.npy": npy(IDS, "<u2")[:-2]}, "not a complete array"),
        ({"a.npy": npy(IDS, object)}, "not a complete array"),
        ({"a.npy": npy(IDS, "<f4")}, "holds float32"),
        (megatron(IDS, 8, "<u2") | {"a.idx": b"MMIDIDX\0\0"}, "not a complete Megatron index"),
        (megatron(IDS, 4, "<u2"), "Was it cut short"),
        ({"a.txt": "Only some naïve text.\n".encode() * 2}, "for which there is data=text"),
        ({"a.bin": b"PK\x03\x04" + bytes(60)}, "it is a zip archive"),
        ({"a.bin": raw([1]), "b.bin.gz": b"\x1f\x8b\x08\0"}, "compressed with gzip"),
        ({"a.bin": b""}, "no tokens to train on"),
        ({"a.txt": b"a", "b.txt": b"b"}, "found no token files"),
    ],
)
def test_an_incomplete_file_another_format_or_an_unknown_id_is_refused(opened, files, message):
    with pytest.raises(CorpusError, match=message):
        opened(files, tokenizer="byte")
