"""Finds and reads the user's data.

sources.py            Turns a `DataConfig` into a source of text: files, a URL or a dataset.
downloads.py          Downloads `data.url`.
files.py              Finds files.
splits.py             Tells training, validation and test files apart by their names.
signatures.py         Names a file that is neither text nor ids, by its first bytes.
opening.py            Decompresses and decodes a file.
text_formats.py       Chooses the reader for a file of text, and refuses one that is something else.
text.py               Reads plain text, and cuts long documents into pieces.
records.py            What the readers of records share: `data.field`, and how to treat a bad one.
json_files.py         Reads JSON Lines, and finds the text in a JSON record.
json_stream.py        Parses JSON that is not one record on each line, such as an array.
csv_files.py          Reads CSV and TSV.
quoting.py            Decides what the quotation marks in a TSV mean.
parquet_files.py      Reads Parquet.
whole_records.py      Reads records with all their keys, for conversations.
saved_datasets.py     Reads the text or the ids in a folder from `save_to_disk`.
hub_datasets.py       Streams a dataset from the Hub, at one commit.
token_files.py        Finds the token files in a folder, and decides which are trained on.
token_formats.py      Recognises the token files of nanoGPT, llm.c, NumPy, Megatron and datatrove.
token_checks.py       Refuses numbers that are unlikely to be token ids.
tokenizer_files.py    Reads a tokenizer from a model's files, and finds the ids around a document.
tokenizer_configs.py  What those files say of special tokens, the chat template and stop ids.
hub_tokenizers.py     Downloads those files from the Hub, at one commit.
"""
