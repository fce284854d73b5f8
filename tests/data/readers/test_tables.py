"""Tables as they are published: with literal quotation marks, or with no header."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tokens

from data import CorpusError
from data.readers import csv_files

VERSE = ['"Stay a while,', "the kettle sings,", 'and rain is on the hill."']


def ids_of(texts):
    return [token for text in texts for token in (*text.encode(), 256)]


def literal(texts, header="id\ttext\n"):
    return header + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


def quoted(texts, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, **{"delimiter": "\t", "lineterminator": "\n"} | dialect)
    writer.writerows([("id", "text"), *enumerate(texts)])
    return out.getvalue()


@pytest.mark.parametrize(
    ("write", "texts"),
    [
        (literal, ['"Come in," said the keeper.', "The lamp was lit."]),
        (literal, ['"Never closed', "The lamp was lit."]),
        (literal, ['"A whole cell."', 'A 5" nail.', *VERSE]),
        (quoted, ['"Come in," said the keeper.', "The lamp was lit."]),
        (quoted, ["Two\nlines", "and a\ttab"]),
        (lambda texts: quoted(texts, quoting=csv.QUOTE_ALL), ["Plain.", "Also plain."]),
    ],
)
def test_both_kinds_of_tsv_give_their_texts(prepare, tmp_path, write, texts):
    (tmp_path / "a.tsv").write_text(write(texts))
    assert tokens(prepare(tmp_path / "a.tsv")) == ids_of(texts)


def test_quotes_that_could_mean_either_are_refused_and_the_advice_works(prepare, tmp_path):
    (file := tmp_path / "a.tsv").write_text(literal(VERSE))
    with pytest.raises(CorpusError, match=r"cannot tell what its quotes mean.*data\.format=tsv"):
        prepare(file)
    assert tokens(prepare(file, format="tsv")) == ids_of(VERSE)
    assert tokens(prepare(file, format="csv")).count(256) == 1


@given(st.lists(st.text('a "\t\n', min_size=1).map(lambda text: f"{text}a"), min_size=1))
def test_a_table_from_a_writer_that_quotes_is_never_taken_for_literal(tmp_path_factory, texts):
    (file := tmp_path_factory.getbasetemp() / "any.tsv").write_text(quoted(texts))
    try:
        found = csv_files.format_of(file, "text", None)
    except CorpusError:
        return
    assert found == "csv"


@pytest.mark.parametrize(
    ("name", "content", "columns", "settings"),
    [
        ("a.tsv", '0\t"So," she said, twice.\n1\tNo.\n', ["label", "text"], {}),
        ("a.csv", '"0","""So,"" she said, twice.","x"\n"1","No.",""\n', ["a", "text", "b"], {}),
        ("a", 'ham\t"So," she said, twice.\nspam\tNo.', ["label", "text"], {"format": "tsv"}),
        ("a.tsv", '"So," she said, twice.\nNo.\n', ["text"], {}),
    ],
)
def test_a_table_with_no_header_gets_one_from_data_columns(
    prepare, tmp_path, name, content, columns, settings
):
    (file := tmp_path / name).write_text(content)
    with pytest.raises(CorpusError, match=r"name all its columns, as in 'data\.columns="):
        prepare(file, **settings)
    texts = ['"So," she said, twice.', "No."]
    assert tokens(prepare(file, columns=columns, **settings)) == ids_of(texts)
    with pytest.raises(CorpusError, match=r"data\.columns has 9 names"):
        prepare(file, columns=[*"abcdefgh", "text"], **settings)
