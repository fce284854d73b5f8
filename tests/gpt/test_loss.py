"""The fused loss against the plain one. The job tests compile it; here it runs eagerly."""

import pytest
import torch
from support import DISK_ONLY, field, inject

import gpt
from ft import harness
from gpt.models.llama import LlamaConfig

FUSED = "parallel.loss=fused"


class SoftCapped(gpt.GPT):
    """A fork whose logits are more than the head's output."""

    def logits(self, tokens):
        return super().logits(tokens).tanh()


def loss_and_gradients(model, tokens, targets):
    model.zero_grad()
    loss = model(tokens, targets)
    loss.backward()
    with torch.no_grad():
        evaluated = model(tokens, targets)
    return [loss, evaluated, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("vocabulary", [257, 256])
@pytest.mark.parametrize(
    "build",
    [
        gpt.GPTConfig(1, 2, 12, 9).build,
        LlamaConfig(1, 2, 12, 9).build,
        lambda vocabulary: SoftCapped(gpt.GPTConfig(1, 2, 12, 9), vocabulary),
    ],
    ids=["gpt2", "llama", "own logits"],
)
def test_the_fused_loss_and_its_gradients_are_the_plain_ones(build, vocabulary):
    torch.manual_seed(0)
    model = build(vocabulary).double()
    tokens, targets = torch.randint(vocabulary, (2, 3, 9))
    targets[0, :3] = torch.tensor([0, vocabulary - 1, -100])
    plain = loss_and_gradients(model, tokens, targets)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    model.fuse_loss(compiler=lambda function: function)
    torch.testing.assert_close(
        loss_and_gradients(model, tokens, targets), plain, rtol=1e-5, atol=1e-5
    )
    assert {name: tensor.shape for name, tensor in model.state_dict().items()} == shapes


def test_a_wholly_masked_batch_has_a_loss_of_nan_and_a_gradient_of_zero_as_with_the_plain_one():
    model = gpt.GPTConfig(1, 2, 12, 9).build(257)
    tokens, targets = torch.randint(257, (3, 9)), torch.full((3, 9), -100)
    plain = loss_and_gradients(model, tokens, targets)
    model.fuse_loss(compiler=lambda function: function)
    for loss, evaluated, *gradients in plain, loss_and_gradients(model, tokens, targets):
        assert loss.isnan() and evaluated.isnan()
        assert not any(gradient.any() for gradient in gradients)


def test_the_estimate_of_the_activations_counts_the_logits():
    with torch.device("meta"):
        model = gpt.GPTConfig().build(50_257)
    assert model.loss_activations_per_token(50_257) == 6 * 50_257
    model.fuse_loss(compiler=lambda function: function)
    assert model.loss_activations_per_token(50_257) == 2 * 50_257


@pytest.mark.job
def test_at_a_real_vocabulary_it_takes_far_less_memory_and_keeps_the_promise(run):
    settings = ["model.vocab_size=50257", "model.block_size=256", "data.val_fraction=0.2"]
    settings += ["train.steps=2", "train.global_batch=8", "train.micro_batch=8", "launch.nproc=1"]
    settings += ["eval.every=2", "audit.every=0", "checkpoint.every=1", *DISK_ONLY]
    plain = run(*settings, name="plain").run.steps()
    # This one fills the compile cache, as the compiler's own memory is not in question.
    hurt = run(*settings, FUSED, inject(("kill", 0, 2)), name="hurt").run
    calm = run(*settings, FUSED).run
    assert field(hurt, "restore") == [1]
    assert harness.first_difference(calm.path, hurt.path) is None

    fused = calm.steps()
    assert fused[2]["val_loss"] == pytest.approx(plain[2]["val_loss"], rel=1e-4)
    assert fused[1]["peak_memory_mb"] < 0.6 * plain[1]["peak_memory_mb"]
    # The last row includes an evaluation. One fp32 copy of the logits would be 412 MB.
    assert fused[2]["peak_memory_mb"] < fused[1]["peak_memory_mb"] + 50
