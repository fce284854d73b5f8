# 1.5B parameters.
n_layer: 48
n_head: 25
n_embd: 1600
block_size: 1024
vocab_size: 50257
