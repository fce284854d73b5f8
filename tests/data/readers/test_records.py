"""JSON, CSV and Parquet, as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tokens

from data import CorpusError
from data.readers import csv_files, json_files, json_stream, records

TEXTS = ["NA", "007", "2024-01-02", 'a, b; "c"\td|e', " two\n\nlines ", "naïve 🙂"]
CLEAN = [token for text in TEXTS for token in (*text.encode(), 256)]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(header=("id", "text"), rows=None, **dialect):
    out = io.StringIO()
    rows = rows or [row.values() for row in ROWS]
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=4)
    return out.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines.jsonl": LINES,
    "blank-lines.NDJSON": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "lines.json": LINES.replace('"text"', '"Text"'),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "joined.jsonl": LINES.replace("}\n", "}", 1).replace('{"id": 3', '\ufeff{"id": 3'),
    "from-jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "late-commas.json": LINES.replace(', "text"', '\n, "text"'),
    "no-line-ends.json": LINES.replace("}\n", "}"),
    "pages.json": json.dumps(ROWS[:2]) + "\n" + json.dumps(ROWS[2:]),
    "odd-fields.json": json.dumps(
        [
            row | {"n ($)": float("nan"), "low": -float("inf"), "id": 2**70, "cut": "\ud83d"}
            for row in ROWS
        ]
    ),
    "strings.json": json.dumps(TEXTS),
    "plain.csv": table(),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "pipes.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "header.csv": table(("ID", "Text ")),
    "spaced.csv": re.sub(r'^("?(id|\d)"?),', r"\1, ", table(), flags=re.MULTILINE),
    "title.csv": 'Export of "2024, all text;\n,\n\n' + table() + "\n,\n9,\n",
    "one-column.csv": table(["text"], [[text] for text in TEXTS], delimiter=";"),
    "joined.csv": table().replace("\n1,", "\n\ufeffid,text\n1,"),
    "comma-in-title.csv": "Our export, second part\nDate,2024-01-02\n" + table(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_tokens_of_the_clean_file(prepare, tmp_path, name):
    text = FORMS[name]
    content = text.encode()
    half = len(content) // 2
    variants = {
        name: content,
        f"windows-{name}": text.replace("\n", "\r\n").encode("utf-8-sig"),
        f"wide-{name}.gz": gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
        f"members-{name}.gz": gzip.compress(content[:half]) + gzip.compress(content[half:]),
        f"frames-{name}.zst": zstd(content[:half]) + zstd(content[half:]),
        f"pzstd-{name}.zst": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd(content),
        f"streams-{name}.xz": lzma.compress(content[:half]) + lzma.compress(content[half:]),
        f"streams-{name}.bz2": bz2.compress(content[:half]) + bz2.compress(content[half:]),
        f"wrong-suffix-{name}.gz": lzma.compress(content),
        f"no-suffix-{name}": bz2.compress(content),
        f"unpacked-by-a-browser-{name}.gz": content,
    }
    for variant, saved in variants.items():
        (tmp_path / variant).write_bytes(saved)
        assert tokens(prepare(tmp_path / variant)) == CLEAN, variant


@pytest.mark.parametrize(("name", "pack"), [("a.parquet", bytes), ("a", bytes), ("a.zst", zstd)])
def test_parquet(prepare, tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(parquet(Text=TEXTS, raw=[t.encode() for t in TEXTS])))
    assert tokens(prepare(tmp_path / name)) == CLEAN
    assert tokens(prepare(tmp_path / name, field="raw")) == CLEAN


def test_a_field_and_a_format_can_be_chosen(prepare, tmp_path):
    nested = json.dumps({"v": 1, "data": ROWS})
    file = tmp_path / "dump"
    file.write_text(nested)
    assert tokens(prepare(file, format="json", field="data.text")) == CLEAN
    file = file.rename(tmp_path / "a.json")
    assert tokens(prepare(file, format="text")) == [*nested.encode(), 256]


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b"', "line 2: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: data.field=text is none of 'body'"),
    ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2: found null in place of text"),
    ("a.jsonl", '{"text": ["a"]}', r'line 1: found \["a"\] in place'),
    ("a.jsonl", '{"text": [{"content": "a"}]}', r"a list of objects.* data\.field=a\.b"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: data.field=text is there 2 times"),
    ("a.jsonl", '{"text": "\\ud800"}', "line 1: the text is not valid Unicode"),
    ("a.json", '[\n{"text": "a"},\n{"text":\n7}]', "line 3: found 7"),
    ("a.json", '[{"text": "a"}\n', "line 2: not valid JSON: .* premature EOF"),
    ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
    ("a.json", '[\n{"text": "a", "text": "b"}]', "line 2: data.field=text is there 2 times"),
    ("a.json", '["a",\n"b \\ud83d c"]', "line 2: .* an emoji is cut in two"),
    ("a.json", '["a",\n"\\ud83d\\u0041"]', "line 2: .* an emoji is cut in two"),
    ("a.jsonl", '{"text": "\\udca9"}', "line 1: .* an emoji is cut in two"),
    ("a.jsonl", '{"text": "©"}'.encode("cp1252"), "line 1: .* Save the file as UTF-8"),
    ("a.json", '["a",\n"©"]'.encode("cp1252"), "line 2: .* Save the file as UTF-8"),
    ("a.jsonl.xz", lzma.compress(LINES.encode())[:-20], "ended before"),
    ("a.jsonl.bz2", bz2.compress(LINES.encode()) + b"BZh9" + bytes(10**5), "is damaged"),
    ("a.json", '[{"text": "a", "scores": [1, NaN]}]', "a NaN .* as JSON Lines"),
    ("a.json", "[" * 100_000, "line 1: not valid JSON"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
    ("a.csv", "text,id\na,1\nb\n", "line 3: 1 cells"),
    ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
    ("a.csv", "id,body\n1,a\n", "no header names data.field=text; .* 'id,body'"),
    ("a.csv", "\nTEXT,Text\na,b\n", "line 2: data.field=text is there 2 times"),
    ("a.csv", "Text\nid,text\n1,a\n", "lines 1 and 2 could each be the header"),
    ("a.csv", "id,text\n1,a\n2,café\n".encode("cp1252"), "line 3: .* Save the file as UTF-8"),
    ("a.parquet", parquet(text=["a", None]), "row 2: found null"),
    ("a.parquet", parquet(body=["a"]), "data.field=text is none of 'body'"),
    ("a.parquet", parquet(text=["a"])[:-5], "magic bytes"),
    ("a.jsonl.zst", zstd(LINES.encode())[:-5], "ended before"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-8] + bytes(8), "cannot read"),
    ("a.csv", "id,type,body\n1,text,a\n2,image,b\n", "lines 1 and 2 could each be the header"),
    ("a.csv", "Text, version 2\ntext,id\na,1\n", "lines 1 and 2 could each be the header"),
    ("a.csv", "id,text\n" + "1,a\n" * 30 + "text,id\nb,2\n", "line 32: a second header"),
    ("a.jsonl", '["doc-1", "a"]\n["doc-2", "b"]', "line 2: rows that are arrays"),
    ("a.txt.gz", "<html>Not found</html>", "is not compressed"),
    ("a.tar.gz", b"", r"reads no \.tar files"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_what_is_broken_or_ambiguous_is_named(prepare, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(CorpusError, match=message) as refusal:
        prepare(tmp_path / name)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "x"),
        ("a.json", '\n{"text": "a", "more": [', '"x", '),
        ("a.csv", "text\n", "x"),
        ("a.csv", 'text\n"', "x\n"),
    ],
)
def test_a_record_over_the_limit_is_refused_unread(
    prepare, tmp_path, monkeypatch, name, start, filler
):
    """The end of the file is damaged, so reading all of it would give another error."""
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1000)
    file = tmp_path / name
    file.write_bytes(gzip.compress((start + filler * 10**6).encode())[:-9])
    with pytest.raises(CorpusError, match="line 2: a record is over the limit of 1,000"):
        prepare(file)


def test_records_with_no_line_ends_may_together_be_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100_000)
    (tmp_path / "a.json").write_text(json.dumps({"text": "word " * 40}) * 1000)
    assert list(json_files.read_json(tmp_path / "a.json", "text")) == ["word " * 40] * 1000


@given(
    texts=st.lists(st.text('ab"\\,;\n é🙂[]{}', min_size=1).filter(str.strip), max_size=6),
    chunk=st.integers(1, 9),
    separator=st.sampled_from(",;\t|"),
)
def test_any_texts_are_read_as_they_were_written(tmp_path_factory, texts, chunk, separator):
    file = tmp_path_factory.getbasetemp() / "records"
    rows = [{"ok": False, "n": -1.5e10, "text": text} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK_CHARS", chunk)
        for content in json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows)):
            file.write_text(content)
            assert list(json_files.read_json(file, "text")) == texts
    cells = [[""], *([1, text] for text in texts)]
    file.write_text(table(rows=cells, delimiter=separator), encoding="utf-8")
    assert list(csv_files.read_csv(file, "text")) == texts


PARTS = ["\\", "ud83d", "\\ud83d", "🙂", '"', "a", ": NaN", ",", "\ud83d ", " \udca9"]


@given(st.lists(st.lists(st.sampled_from(PARTS)).map("".join)), st.integers(1, 30))
def test_an_array_gives_the_texts_that_json_loads_gives(tmp_path_factory, texts, chunk):
    file = tmp_path_factory.getbasetemp() / "array"
    file.write_text(json.dumps([{"n": float("nan"), "text": text} for text in texts]))
    valid = [text for text in texts if not re.search("[\ud800-\udfff]", text)]
    bad = records.BadRecords(skips=True, is_quiet=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK_CHARS", chunk)
        assert list(json_files.read_json(file, "text", bad)) == valid
    assert bad.count == len(texts) - len(valid)


FLAWED = {
    "a.jsonl": '{"text": "a"}\n{"text": null}\n{"text": "cut\n{"id": 1}\n{"text": "b"}\n',
    "b.jsonl": '{"text": "a"}\n{"text": "\\ud83d"}\n[1]\n"' + "x" * 300 + '"\n{"text": "b"}',
    "a.json": '[{"text": 1.5}, {"text": "a"}, {"text": "\\ud83d"}, null, {"text": "b"}]',
    "a.csv": b"id,text\n1,a\n2\n3,x,y\n4,caf\xe9\n5,b\n",
    "a.parquet": parquet(text=[None, b"a", b"\xff", None, b"b"]),
}


@pytest.mark.parametrize("name", FLAWED)
def test_bad_records_are_skipped_and_counted_on_request(
    prepare, tmp_path, monkeypatch, caplog, name
):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100)
    content = FLAWED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    for _ in "prepared", "from the cache":
        caplog.clear()
        assert tokens(prepare(tmp_path / name, skip_bad_records=True)) == [97, 256, 98, 256]
        assert "bad records skipped in the training text: 3;" in caplog.text
    with pytest.raises(CorpusError, match=r"add data\.skip_bad_records=true"):
        prepare(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '["a", "b" "c"]'),
        ("a.json", '// list\n[\n"a",\n"b"\n]'),
        ("a.csv", 'text\na\n"b\nc\n'),
    ],
)
def test_a_flaw_that_hides_the_next_record_is_never_skipped(prepare, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(CorpusError) as refusal:
        prepare(tmp_path / name, skip_bad_records=True)
    assert "skip_bad_records" not in str(refusal.value)


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_memory_does_not_grow_with_the_records(tmp_path, name):
    rows = [{"id": 1, "text": "x" * 5000}] * 2000
    content = json.dumps(rows) if name == "a.json" else table(rows=[r.values() for r in rows])
    (tmp_path / name).write_text(content)
    tracemalloc.start()
    try:
        read = json_files.read_json if name == "a.json" else csv_files.read_csv
        assert sum(1 for _ in read(tmp_path / name, "text")) == 2000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 10
    finally:
        tracemalloc.stop()
