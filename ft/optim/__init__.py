"""Optimizers whose state can be saved, and restored on any number of ranks.

optimizer   `ft.Optimizer`, which clips the gradients and calls the next two
adamw       fused AdamW on each rank's shards
muon        Muon, in which each matrix is orthogonalized whole, by one rank
schedule    the settings, and the learning rate as a function of the step
stock       the state of an optimizer from `torch.optim`
changes     the parameters that a loop has frozen, thawed or added, for a restore
companions  finds a scheduler that is not saved, and refuses a `GradScaler`
"""
