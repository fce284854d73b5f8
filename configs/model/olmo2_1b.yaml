# OLMo-2-0425-1B's shape: 1.48B parameters.
arch: transformers
type: olmo2
n_layer: 16
n_head: 16
n_embd: 2048
block_size: 4096
vocab_size: 100352
config:
  intermediate_size: 8192
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_theta: 500000.0}
