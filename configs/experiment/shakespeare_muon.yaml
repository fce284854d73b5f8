# @package _global_
# The Shakespeare recipe's model and tokens, with Muon. `python -m bench.optimizers` tuned it.
defaults:
  - shakespeare

optim:
  name: muon
  lr: 8e-3
  schedule: wsd
  decay_fraction: 0.8
  min_lr_ratio: 0
  weight_decay: 0.05
