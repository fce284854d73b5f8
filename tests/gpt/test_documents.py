"""`model.document_mask`: attention stops at the end-of-text id."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpt
from gpt import documents
from gpt.models.llama import LlamaConfig

END = 10
CONFIGS = [gpt.GPTConfig(2, 2, 12, 16), LlamaConfig(2, 4, 16, 16, n_kv_head=2)]
each_architecture = pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.arch)


def build(config, document_mask):
    torch.manual_seed(0)
    model = replace(config, document_mask=document_mask).build(END + 1)
    model.set_end_of_text(END)
    return model


@given(st.lists(st.sampled_from([0, END]), min_size=1, max_size=9))
def test_a_token_sees_what_came_since_the_last_end_of_text(tokens):
    positions = documents.positions(torch.tensor([tokens]), END)
    mask = documents.attention_mask(positions, torch.float32)[0, 0]
    for query in range(len(tokens)):
        visible = [key <= query and END not in tokens[key:query] for key in range(len(tokens))]
        assert (mask[query] == 0).tolist() == visible
        assert positions[0, query] == sum(visible) - 1


@each_architecture
def test_each_document_has_the_logits_that_it_has_alone_in_a_model_with_no_mask(config):
    """So they depend on nothing before it, and an export gives them too."""
    masked, plain = build(config, True), build(config, False)
    rows = [[[1, 2, END], [END], [3, 4, 5, END], [6]], [[7, END], [3, 4, 5, END], [8, 9, 1]]]
    tokens = torch.tensor([[token for document in row for token in document] for row in rows])
    alone = torch.stack([torch.cat([plain(torch.tensor([d]))[0] for d in row]) for row in rows])
    torch.testing.assert_close(masked(tokens), alone)
    assert not torch.allclose(plain(tokens), alone, atol=1e-3)

    other_past = tokens.clone()
    other_past[:, 0] = 9
    assert torch.equal(masked(other_past)[:, 3:], masked(tokens)[:, 3:])


@each_architecture
@pytest.mark.parametrize("shows_bos", [True, False], ids=["new run", "earlier release"])
def test_a_document_sees_a_bos_that_is_the_end_of_text_id_too(config, shows_bos):
    masked, plain = build(replace(config, mask_shows_bos=shows_bos), True), build(config, False)
    masked.set_end_of_text(END, begin_of_text=[END])
    document = [END, 3, 4] if shows_bos else [3, 4]
    together = masked(torch.tensor([[END, 1, 2, END, END, 3, 4]]))
    torch.testing.assert_close(together[:, -len(document) :], plain(torch.tensor([document])))


@each_architecture
def test_the_fused_loss_and_sampling_obey_the_mask(config):
    model = build(config, True)
    tokens = torch.tensor([[1, 2, END, 3, 4], [5, 6, END, 3, 4]])
    targets = torch.tensor([[-100, -100, -100, 4, 5]])
    alone = model(tokens[:1, 3:], targets[:, 3:])
    model.fuse_loss(compiler=lambda function: function)
    torch.testing.assert_close(model(tokens[:1], targets), alone)

    samples = []
    for prompt in tokens:
        torch.manual_seed(0)
        samples.append(gpt.generate(model, prompt, 30, block_size=16, vocab_size=END + 1))
    assert samples[0] == samples[1]


@each_architecture
def test_a_model_that_was_not_told_the_id_refuses_to_run(config):
    with pytest.raises(gpt.ModelError, match="set_end_of_text"):
        replace(config, document_mask=True).build(END + 1)(torch.tensor([[1]]))


def test_an_architecture_that_does_not_declare_its_support_refuses_the_key(monkeypatch):
    # Now Llama is like a fork's subclass, whose parent alone declares it.
    monkeypatch.delattr(LlamaConfig, "supports_document_mask")
    monkeypatch.setattr(gpt.ModelConfig, "supports_document_mask", True)
    build(CONFIGS[1], False)
    with pytest.raises(gpt.ModelError, match=r"model\.arch=llama does not support model\.doc"):
        build(CONFIGS[1], True)
