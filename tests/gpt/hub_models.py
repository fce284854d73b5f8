"""What the tests of import and export share."""

import torch

import gpt
from ft.parallel import sharding


def randomised(model):
    """Give every parameter large random values. Gains of 1 and biases of 0 would hide mistakes."""
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    return model.eval()


def imported(folder, **changes):
    """Load the model in a folder, after making `changes` to its config."""
    published = gpt.Pretrained(str(folder))
    config = published.config()
    vars(config).update(changes)
    model = config.build(0).to_empty(device="cpu").requires_grad_(False).eval()
    sharding.initialise(model.named_buffers(), model.init_tensor, seed=0)
    sharding.initialise(model.saved_tensors(), published.initialiser(model), seed=0)
    return model
