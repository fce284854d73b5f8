"""A tokenizer is read from its own config, and frames documents as `transformers` does."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from made_up_tokenizers import BEGIN, END, SPECIAL, TEMPLATE, TEXTS, TURN, jsonl, saved, trained
from support import tokens

import data
import gpt
from data import CorpusError, special_text, tokenizing
from data.readers import text
from data.reading import Reading

KINDS = ["bpe", "merging", "unigram", "wordpiece"]
AWKWARD = [*TEXTS, "  two  spaces\n\tand a tab ", "naïve 日本語 🙂 1234"]
CHAT = [{"role": "user", "content": "the old fox"}]
NAMED = {"bos_token": BEGIN, "eos_token": END}


def theirs(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def framed_by_transformers(folder, texts):
    tokenizer = theirs(folder)
    ids = []
    for document in tokenizer(texts).input_ids:
        ids += (
            document
            if document[-1] == tokenizer.eos_token_id
            else [*document, tokenizer.eos_token_id]
        )
    return ids


def exported(name, folder):
    ours = data.make_tokenizer(name, ())
    folder.mkdir()
    model = gpt.GPTConfig(1, 1, 8).build(ours.vocab_size)
    configs = ours.hub_configs()
    gpt.export(model, ours.vocab_size, ours.to_hub(), ours.end_of_text, folder, configs=configs)
    return folder


@pytest.fixture
def documents(tmp_path):
    return jsonl(tmp_path / "documents.jsonl", AWKWARD)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("frame", [None, f"{BEGIN} $A", f"$A {END}", f"{BEGIN} {TURN} $A {END}"])
def test_documents_are_framed_as_in_transformers(prepare, documents, tmp_path, kind, frame):
    tokenizer = trained(kind, frame)
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=64, pad_id=2, pad_token=TURN)
    folder = saved(tmp_path / "model", tokenizer)
    assert tokens(prepare(documents, tokenizer=folder)) == framed_by_transformers(folder, AWKWARD)

    original, copy = theirs(folder), theirs(exported(folder, tmp_path / "out"))
    assert copy(AWKWARD).input_ids == original(AWKWARD).input_ids
    assert (copy.bos_token, copy.eos_token) == (BEGIN, END)


AS_DICT = {"content": TURN, "lstrip": False, "normalized": False}


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {"eos_token": TURN},
            "config": {"model_type": "llama", "eos_token_id": 1},
        },
        {"tokenizer_config": {"eos_token": AS_DICT | {"__type": "AddedToken"}}},
        {"tokenizer_config": NAMED, "special_tokens_map": {"eos_token": AS_DICT}},
        {
            "tokenizer_config": NAMED | {"added_tokens_decoder": {}},
            "special_tokens_map": {"eos_token": TURN},
        },
        {"tokenizer_config": NAMED | {"add_bos_token": False}},
        {"tokenizer_config": {"eos_token": "<|new|>"}},
    ],
)
def test_the_config_files_take_precedence_as_in_transformers(prepare, documents, tmp_path, files):
    folder = saved(tmp_path / "model", **files)
    expected = framed_by_transformers(folder, AWKWARD)
    assert tokens(prepare(documents, tokenizer=folder)) == expected
    assert tokens(prepare(documents, tokenizer=f"{folder}/tokenizer.json")) == expected


@pytest.mark.parametrize("name", ["corpus.json", "environment.json"])
def test_a_users_file_with_one_of_our_names_changes_no_token(prepare, documents, tmp_path, name):
    folder = saved(tmp_path / "model")
    jsonl(Path(folder, name))
    assert tokens(prepare(documents, tokenizer=folder)) == framed_by_transformers(folder, AWKWARD)


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_advice_for_an_add_bos_token_that_disagrees_works(tmp_path, caplog, add_bos):
    tokenizer = trained(frame=None) if add_bos else trained()
    config = NAMED | {"add_bos_token": add_bos}
    folder = saved(tmp_path / "model", tokenizer, tokenizer_config=config)
    assert bool(data.make_tokenizer(folder, ()).begin_of_text) != add_bos
    assert "set that attribute, call save_pretrained" in caplog.text

    loaded = theirs(folder)
    loaded.add_bos_token = add_bos
    loaded.save_pretrained(tmp_path / "new")
    caplog.clear()
    assert bool(data.make_tokenizer(str(tmp_path / "new"), ()).begin_of_text) == add_bos
    assert not caplog.text


def test_without_an_eos_token_other_places_name_the_end(tmp_path, caplog):
    def end(name, tokenizer=None, **files):
        folder = saved(tmp_path / name, tokenizer, tokenizer_config={}, **files)
        return data.make_tokenizer(folder, ()).end_of_text

    assert end("a", config={"eos_token_id": 2}) == 2
    assert end("b", generation_config={"eos_token_id": [1, 2]}) == 1
    assert end("c", trained(frame=f"$A {TURN}")) == 2
    assert end("d", trained(special=[BEGIN, "</s>"])) == 1
    assert not caplog.text
    assert end("e", config={"eos_token_id": 70}) == trained().get_vocab_size()  # 70 is a letter
    assert "gets a new id" in caplog.text


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_vocab_json_with_its_merges_is_read(prepare, documents, tmp_path, add_bos):
    config = NAMED | {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": add_bos}
    tokenizer = trained()
    added = {"mill.": tokenizer.get_vocab_size()}
    folder = saved(tmp_path / "model", tokenizer_config=config, added_tokens=added)
    Path(folder, "tokenizer.json").unlink()
    tokenizer.model.save(folder)
    assert gpt.Pretrained(folder).tokenizer() == folder
    corpus = prepare(documents, tokenizer=folder)
    assert tokens(corpus) == framed_by_transformers(folder, AWKWARD)
    assert (tokens(corpus)[0] == 0) == add_bos
    assert added["mill."] in tokens(corpus)


def test_files_that_cannot_be_read_are_refused_by_name(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e")
    assert gpt.Pretrained(str(tmp_path)).tokenizer() == str(tmp_path)
    with pytest.raises(CorpusError, match=r"has no tokenizer\.json.*save_pretrained"):
        data.make_tokenizer(str(tmp_path), ())
    saved(tmp_path, tokenizer_config={"added_tokens_decoder": {"7": {"content": END}}})
    with pytest.raises(CorpusError, match="the id 7, and its vocabulary gives 1"):
        data.make_tokenizer(str(tmp_path), ())
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(CorpusError, match=r"tokenizer_config\.json is not JSON"):
        data.make_tokenizer(str(tmp_path), ())


@pytest.mark.parametrize("kind", KINDS)
def test_a_special_tokens_spelling_stays_text(tmp_path, kind):
    folder = saved(tmp_path, trained(kind))
    tokenizer = data.make_tokenizer(folder, ())
    spelled = " ".join(SPECIAL)
    [ids] = tokenizer.encode([spelled])
    assert min(ids) >= len(SPECIAL)
    assert tokenizer.decode(ids).replace(" ", "") == "".join(SPECIAL)
    [parsed] = tokenizer.encode([spelled], parse_special_tokens=True)
    assert parsed.tolist() == theirs(folder).encode(spelled, add_special_tokens=False)
    if kind != "bpe":  # the first release gave the token itself, and its runs still get that
        assert 1 in data.make_tokenizer(folder, (), Reading(version=1)).encode([spelled])[0]


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_plain_bpe_that_can_build_a_special_token_keeps_it_as_text(tmp_path, ignore_merges):
    merges = [] if ignore_merges else [("<", "e"), ("<e", ">")]
    vocabulary = {"<e>": 0, "<": 1, "e": 2, ">": 3, "<e": 4}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, ignore_merges=ignore_merges)
    )
    folder = saved(tmp_path, tokenizer, tokenizer_config={"eos_token": "<e>"})
    ours = data.make_tokenizer(folder, ())
    assert ours.encode(["<e>"])[0].tolist() == ([1, 2, 3] if ignore_merges else [4, 3])
    assert (ours.end_of_text, ours.vocab_size) == (0, 5)


@pytest.mark.parametrize("name", ["byte", "char", "model"])
def test_stories_with_markers_between_them(prepare, tmp_path, monkeypatch, caplog, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text, "PIECE_CHARS", 50)  # some cuts fall inside a marker
    saved(tmp_path / "model", trained(frame=None, special=["<|endoftext|>"]), config={})
    Path("stories.txt").write_text("\n<|endoftext|>\n".join(["once"] * 40))
    for _ in "prepared", "found in the cache":
        caplog.clear()
        corpus = prepare("stories.txt", tokenizer=name)
        assert "spells the special token <|endoftext|>" in caplog.text
        assert "data.parse_special_tokens=true" in caplog.text
    assert tokens(corpus).count(corpus.tokenizer().end_of_text) == 1

    caplog.clear()
    corpus = prepare("stories.txt", tokenizer=name, parse_special_tokens=True)
    assert tokens(corpus).count(corpus.tokenizer().end_of_text) == 40
    assert "spells" not in caplog.text


@given(st.lists(st.text("<ab>", min_size=4, max_size=9), min_size=1, max_size=5))
def test_moving_the_cuts_keeps_the_text_and_every_special_token(parts):
    pieces = [text.Piece(part, number == len(parts)) for number, part in enumerate(parts, 1)]
    moved = list(special_text.keep_whole(pieces, ["<a>"]))
    assert "".join(piece.text for piece in moved) == "".join(parts)
    assert sum(piece.text.count("<a>") for piece in moved) == "".join(parts).count("<a>")
    assert [piece.ends_document for piece in moved] == [False] * (len(moved) - 1) + [True]


@pytest.mark.parametrize("words", ["the old mill is red so ", "mill"], ids=["spaces", "none"])
@pytest.mark.parametrize("adds_space", ["normalizer", "byte level", "metaspace"])
def test_a_cut_in_a_long_document_adds_no_space(prepare, tmp_path, monkeypatch, adds_space, words):
    tokenizer = trained("unigram" if adds_space == "metaspace" else "bpe")
    if adds_space == "normalizer":  # as in Llama 2
        tokenizer.normalizer = tokenizers.normalizers.Prepend(" ")
    elif adds_space == "byte level":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    document = words * 30
    (tmp_path / "long.txt").write_text(document)
    monkeypatch.setattr(text, "PIECE_CHARS", 50)
    ids = tokens(prepare(tmp_path / "long.txt", tokenizer=saved(tmp_path / "own", tokenizer)))[1:-1]
    whole = tokenizer.encode(document, add_special_tokens=False).ids
    assert tokenizer.decode(ids) == tokenizer.decode(whole)
    assert ids == whole or " " not in words


def test_a_document_gets_one_bos_and_one_end(prepare, tmp_path, monkeypatch):
    folder = saved(tmp_path / "model")
    expected = framed_by_transformers(folder, TEXTS)
    spelled = jsonl(tmp_path / "spelled.jsonl", [f"{BEGIN}{TEXTS[0]}{END}", TEXTS[1]])
    assert tokens(prepare(spelled, tokenizer=folder, parse_special_tokens=True)) == expected
    for module in text, tokenizing:  # now each document lies in several batches
        monkeypatch.setattr(module, "PIECE_CHARS", 24)
    long = [TEXTS[0] * 3] * 2
    corpus = prepare(jsonl(tmp_path / "long.jsonl", long), tokenizer=folder)
    assert tokens(corpus) == framed_by_transformers(folder, long)


@pytest.mark.parametrize("place", ["config", "file", "files"])
def test_an_export_keeps_the_chat_template_and_the_stop_ids(tmp_path, place):
    import transformers

    config = NAMED | {"pad_token": TURN, "additional_special_tokens": [SPECIAL[3]]}
    config["chat_template"] = TEMPLATE if place == "config" else "the files override this"
    generation = {"bos_token_id": 0, "eos_token_id": [1, 2], "do_sample": True, "top_p": 0.5}
    generation |= {"no_repeat_ngram_size": 3, "suppress_tokens": [3]}
    folder = saved(tmp_path / "model", tokenizer_config=config, generation_config=generation)
    if place != "config":
        Path(folder, "chat_template.jinja").write_text(TEMPLATE)
    if place == "files":
        Path(folder, "additional_chat_templates").mkdir()
        Path(folder, "additional_chat_templates/short.jinja").write_text("short")

    # The stored file alone has all of it, and the `tokenizers` library still loads that file.
    stored = tmp_path / "stored.json"
    stored.write_text(data.make_tokenizer(folder, ()).to_json())
    assert tokenizers.Tokenizer.from_file(str(stored)).token_to_id(TURN) == 2
    out = exported(str(exported(str(stored), tmp_path / "once")), tmp_path / "twice")
    original, copy = theirs(folder), theirs(out)
    assert copy.chat_template == original.chat_template
    assert copy.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
    assert copy.special_tokens_map == original.special_tokens_map
    assert sorted(copy.all_special_ids) == sorted(original.all_special_ids)
    kept = transformers.GenerationConfig.from_pretrained(out).to_dict()
    assert generation.items() <= kept.items()


@pytest.mark.parametrize(
    ("kind", "frame", "is_taken"),
    [("bpe", None, True), ("bpe", f"{BEGIN} $A", False), ("unigram", None, False)],
)
def test_a_corpus_of_the_release_is_taken_only_if_its_tokens_are_right(
    documents, tmp_path, kind, frame, is_taken
):
    tokenizer = trained(kind, frame, [BEGIN, "</s>", *SPECIAL[2:]])
    config = {"eos_token": "</s>", "chat_template": TEMPLATE}
    folder = saved(tmp_path / "model", tokenizer, tokenizer_config=config)
    settings = data.DataConfig(
        "text", str(documents), tokenizer=folder, cache_dir=str(tmp_path / "c")
    )
    old = data.prepare(settings, reading=Reading(version=1))
    assert 0 not in tokens(old)
    new = data.prepare(settings, reading=Reading(version=2))
    assert (new.folder == old.folder) == is_taken
    assert new.tokenizer().hub_configs()["tokenizer_config.json"]["chat_template"] == TEMPLATE

    # A mixture takes the old corpus beside new text only if both are framed alike.
    sources = {"old": data.SourceConfig(1, path=str(old.folder))}
    sources["new"] = data.SourceConfig(1, path=str(jsonl(tmp_path / "more.jsonl")))
    mixed = data.DataConfig("mix", mix=sources, tokenizer=folder, cache_dir=settings.cache_dir)
    if frame:
        with pytest.raises(CorpusError, match="other tokens around a document") as refusal:
            data.prepare_mixture(mixed)
        mixed.tokenizer = str(refusal.value).rpartition("data.tokenizer=")[2]
    assert 0 not in tokens(data.prepare_mixture(mixed).corpora["new"])


def test_token_files_get_no_bos_but_a_warning(prepare, tmp_path, caplog):
    folder = saved(tmp_path / "model")
    for first in 0, 9:
        np.save(tmp_path / f"{first}.npy", np.array([first, 70, 90, 80, 1] * 9))
        corpus = prepare(tmp_path / f"{first}.npy", "tokens", tokenizer=folder)
        assert (corpus.tokens, corpus.tokenizer().begin_of_text) == (45, (0,))
        assert ("adds no BOS to token files" in caplog.text) == (first != 0)


def test_a_hub_tokenizer_stays_at_its_commit(documents, tmp_path, monkeypatch):
    first, second = "a" * 40, "b" * 40
    saved(tmp_path / first)
    saved(tmp_path / second, tokenizer_config={"eos_token": TURN})
    hub = {None: first, first: first, second: second}

    def download(repository, file, revision):
        path = tmp_path / hub[revision] / file
        if not path.exists():
            plain_404 = OSError()  # as from a mirror
            plain_404.response = SimpleNamespace(status_code=404)
            raise huggingface_hub.errors.LocalEntryNotFoundError(file) from plain_404
        return str(path)

    def prepare(name="owner/name", path=documents, **options):
        config = data.DataConfig(
            "text", str(path), tokenizer=name, cache_dir=str(tmp_path / "cache")
        )
        return data.prepare(config, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(gpt.ModelError, match=r"it has no config\.json"):
        gpt.Pretrained("owner/name").config()
    corpus = prepare()
    assert corpus.reading.revisions == {"models/owner/name@main": first}
    hub[None] = second
    shutil.rmtree(tmp_path / "cache")
    assert prepare(reading=corpus.reading).fingerprint == corpus.fingerprint
    assert prepare(f"owner/name@{first}").fingerprint == corpus.fingerprint
    assert tokens(prepare())[-1] == 2

    hub.clear()  # the Hub is not asked again, even for other text
    assert tokens(prepare(path=jsonl(tmp_path / "more.jsonl")))[-1] == 2
    with pytest.raises(CorpusError, match=r"data\.tokenizer=bytes is not"):
        prepare("bytes")


def test_a_tokenizer_read_offline_is_not_kept(prepare, documents, tmp_path, monkeypatch):
    """The first release fetched only tokenizer.json, so the Hub's cache may have nothing else."""
    snapshot = tmp_path / ("a" * 40)
    saved(snapshot, trained(special=[BEGIN, "</s>", TURN]), config={})

    def download(repository, file, revision):
        if not (snapshot / file).exists():
            plain_404 = OSError()
            plain_404.response = SimpleNamespace(status_code=404)
            raise huggingface_hub.errors.LocalEntryNotFoundError(file) from plain_404
        return str(snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert tokens(prepare(documents, tokenizer="owner/name"))[-1] == 1
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    (snapshot / "tokenizer_config.json").write_text(json.dumps({"eos_token": TURN}))
    assert tokens(prepare(documents, tokenizer="owner/name"))[-1] == 2


def test_a_tokenizer_of_a_later_format_is_refused(tmp_path):
    fields = json.loads(data.make_tokenizer(saved(tmp_path), ()).to_json())
    fields["model"]["ftgpt"]["format"] += 1
    (tmp_path / "later.json").write_text(json.dumps(fields))
    with pytest.raises(CorpusError, match="a later ftgpt"):
        data.make_tokenizer(str(tmp_path / "later.json"), ())
