# Qwen3-30B-A3B's shape: 30.5B parameters, of which a token meets 3.35B.
arch: transformers
type: qwen3_moe
n_layer: 48
n_head: 32
n_embd: 2048
block_size: 4096
vocab_size: 151936
config:
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
  rope_parameters: {rope_theta: 1000000.0}
