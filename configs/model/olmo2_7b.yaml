# OLMo-2-1124-7B's shape: 7.30B parameters.
arch: transformers
type: olmo2
n_layer: 32
n_head: 32
n_embd: 4096
block_size: 4096
vocab_size: 100352
config:
  intermediate_size: 11008
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_theta: 500000.0}
