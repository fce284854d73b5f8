# Qwen3-8B's shape: 8.19B parameters.
arch: transformers
type: qwen3
n_layer: 36
n_head: 32
n_embd: 4096
block_size: 4096
vocab_size: 151936
config:
  num_key_value_heads: 8
  head_dim: 128
  intermediate_size: 12288
  rope_parameters: {rope_theta: 1000000.0}
