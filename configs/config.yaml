# Keys and their defaults are in schema.py; `python train.py --cfg job` prints them all.
defaults:
  - schema
  - _self_
  - model: tiny
  - data: torch_source
  - experiment: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run:
  dir: runs/${hydra:runtime.choices.experiment}

# Hydra's timestamped folders would give each rank, and each restart, a run of its own.
hydra:
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  output_subdir: null
  help:
    app_name: ftgpt train
    header: "Train a GPT. Repeating a command resumes its run.\n"
