source: hub
path: HuggingFaceFW/fineweb-edu
subset: sample-10BT
tokenizer: openai-community/gpt2
max_tokens: 3_000_000_000 # 6 GB on disk
val_fraction: 0.002
