# Qwen3-0.6B's shape: 596M parameters.
arch: transformers
type: qwen3
n_layer: 28
n_head: 16
n_embd: 1024
block_size: 4096
vocab_size: 151936
config:
  num_key_value_heads: 8
  head_dim: 128
  intermediate_size: 3072
  tie_word_embeddings: true
  rope_parameters: {rope_theta: 1000000.0}
