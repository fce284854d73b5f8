# A tiny Qwen3, with the shape of `llama`.
arch: transformers
type: qwen3
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
config:
  num_key_value_heads: 2
  head_dim: 32
  intermediate_size: 352
