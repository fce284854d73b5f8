# A tiny OLMo 2.
arch: transformers
type: olmo2
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
config:
  intermediate_size: 352
