# @package _global_
# nanoGPT's recipe for a CPU.
defaults:
  - override /data: shakespeare

model:
  block_size: 64
  bias: false
train:
  steps: 2000
  global_batch: 12
  micro_batch: 6
optim:
  lr: 1e-3
  warmup_steps: 100
  beta2: 0.99
eval:
  every: 500
  sequences: 2000 # all of the held-out text
