# @package _global_
# 124M parameters on 2.6B tokens, with GPT-3 Small's batch and learning rate. For GPUs.
defaults:
  - override /model: gpt2
  - override /data: fineweb_edu

train:
  steps: 5000
  global_batch: 512
  micro_batch: 16
optim:
  lr: 6e-4
  warmup_steps: 700
eval:
  sequences: 2048
