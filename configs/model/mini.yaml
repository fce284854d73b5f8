# 11M parameters.
n_layer: 6
n_head: 6
n_embd: 384
block_size: 256
