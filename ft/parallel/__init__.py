"""What gives a step the same bits on any number of ranks.

config          the `parallel.*` keys
group           the ranks, and the small collectives by which they agree
sharding        FSDP2, and initial weights that do not depend on the shards
rng             random numbers as a function of the data position
gradients       a step's gradient, accumulated over its micro-batches
ordered_reduce  the sum of the ranks' gradients, in one fixed order
sum_plan        which rank computes each, and which a node adds before it sends them
fold            adding rows in their order, with few kernels
results         each micro-batch's loss and metrics, sent to every rank
model_checks    refusing a model that would break the promise
grad_norm       the gradient norm, as a sum of integers
device, cpu     all that differs between a GPU and a CPU
shared_memory   a faster transport than gloo, for CPU ranks on one machine
compile_cache   keeping what a standby has compiled from changing a bit
tensor_hash     a quick hash of tensors, for the audit
foreach         torch's operations on lists of tensors
"""
