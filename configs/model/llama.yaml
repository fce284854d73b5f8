# 0.8M parameters, as `tiny`. The keys are those of gpt/models/llama.py.
arch: llama
n_layer: 4
n_head: 4
n_kv_head: 2
n_embd: 128
block_size: 64
