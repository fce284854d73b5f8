# A tiny Gemma 3. Five of its six layers see only the last 16 tokens.
arch: transformers
type: gemma3_text
n_layer: 6
n_head: 4
n_embd: 128
block_size: 64
config:
  num_key_value_heads: 2
  head_dim: 32
  query_pre_attn_scalar: 32
  intermediate_size: 352
  sliding_window: 16
