source: hub
path: Skylion007/openwebtext
tokenizer: openai-community/gpt2
max_tokens: 3_000_000_000 # 6 GB on disk
val_fraction: 0.002
