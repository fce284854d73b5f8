# A tiny Qwen3 mixture of experts. Each token goes to two of eight.
arch: transformers
type: qwen3_moe
n_layer: 4
n_head: 4
n_embd: 128
block_size: 64
config:
  num_key_value_heads: 2
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  norm_topk_prob: true
