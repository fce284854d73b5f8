"""Benchmarks, and the experiments behind the figures in the docs.

`python -m bench` compares ftgpt with the baselines on the CPU:
    speed       tokens a second, and the time to the first step
    faults      the time to recover from a kill, and goodput under faults
    stall       what a snapshot costs a step, and how long a restore takes
    memory      the peak RAM of a rank

Each of these is a command of its own, `python -m bench.NAME`:
    gpu         speed, snapshots and recovery on one GPU (`make bench-gpu`)
    attention   the attention kernels, with and without determinism
    loss_memory the peak memory of the fused loss against that of the plain one
    versions    speed and recovery against another checkout of ftgpt
    audit       what an audit costs
    checks      what the rehearsal and the comparison of repeated steps cost
    soak        `ftgpt chaos` over many seeds (`make soak`)
    recovery    how long hangs and lost nodes stop a run
    spikes      what the spike guard does to real runs
    planner     the goodput planner's forecast against a real run
    age         what `ftgpt report` and `ftgpt status` cost on a run of a million steps
    aged        what a recovery, `branch` and `resume` cost in such a run
    traffic     the gradient bytes between two nodes
    scale       what one rank of 1,024 does, in a simulation
    mixture     what reading a mixture's batch costs
    optimizers  AdamW and Muon, tuned alike
    folder_calls  how many calls a quiet launcher makes on the run folder
    preparation the time and memory that preparing a corpus takes
    published   our logits against those of `transformers`
    families    every causal language model of `transformers`, on one rank and on two
    wrapped     the speed of such a model, and the memory of its import
    packing     how well conversations fill their sequences, and what preparing them takes
    bigram      the validation loss that a trained model has to beat

The shared parts:
    baselines/  the training loops that ftgpt is compared with
    workspace   starts ftgpt and the baselines on the same model, corpus and batch
    runs        whole runs of train.py, for the experiments
    turns       times jobs in turns, so that a drift of the machine affects all alike
    inside      runs a measurement inside the ranks
    mirror      stands in for the other ranks of that simulation
    ours        train.py, with the signal handler that the baselines have
    tokens      a synthetic corpus
    figures     formats the rows of the tables
"""
