"""Small tokenizers of each kind, in folders like those of published models."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

TEXTS = ["a red fox ran past the old mill.", "the mill is 42 years old <or> more / less | so"]
BEGIN, END, TURN, UNKNOWN = SPECIAL = ["<|open|>", "<|close|>", "<|turn|>", "<what>"]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"


def trained(kind="bpe", frame=f"{BEGIN} $A", special=SPECIAL):
    """The special tokens have the ids from 0. Most kinds can also find them in their vocabulary."""
    options = {"special_tokens": special, "vocab_size": 300, "show_progress": False}
    texts = TEXTS
    if kind == "bpe":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options
        )
    elif kind == "merging":  # it has learned merges that build the special tokens
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        trainer = trainers.BpeTrainer(**options)
        texts = [*TEXTS, *special]
    elif kind == "unigram":
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token=UNKNOWN, initial_alphabet=list("cu"), **options)
        texts = [*TEXTS, "w h a t"]
    else:
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
        texts = [*TEXTS, "x|openclosturwha>"]
    tokenizer.train_from_iterator(texts, trainer)
    if frame:
        ids = [(token, number) for number, token in enumerate(special)]
        tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=ids)
    return tokenizer


def saved(folder, tokenizer=None, **files):
    """Write a tokenizer, and a JSON file for each keyword. By default, it has a BOS and an end."""
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or trained()).save(str(folder / "tokenizer.json"))
    general = {"tokenizer_class": "PreTrainedTokenizerFast"}
    files = files or {"tokenizer_config": {"bos_token": BEGIN, "eos_token": END}}
    for name, content in files.items():
        content = general | content if name == "tokenizer_config" else content
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def jsonl(file, texts=TEXTS):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file
