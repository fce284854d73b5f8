# TinyLlama's shape: 1.1B parameters with its 32,000 tokens.
arch: llama
n_layer: 22
n_head: 32
n_kv_head: 4
n_embd: 2048
n_hidden: 5632
block_size: 2048
