# 0.8M parameters: minutes on a laptop.
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
