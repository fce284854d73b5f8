# @package _global_
# What `ftgpt chaos` trains, unless it is given another experiment. It sets the length itself.
model:
  dropout: 0.1 # or lost randomness would not show
train:
  global_batch: 8
  micro_batch: 2 # two micro-batches would have the same sum in either order
optim:
  warmup_steps: 20
eval:
  every: 25
  sequences: 16
spike:
  rewind: 5
  skip_ahead: 5
watchdog:
  first_timeout: 120
