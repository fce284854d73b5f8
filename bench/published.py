"""Our logits against those of `transformers`: `python -m bench.published HUB_NAME`.

It imports a published model, and compares it with the original. Then it exports the model again,
and compares it with what `transformers` makes of the export. A gap that is gone in fp64 is only
rounding.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor

import data
import gpt

TEXT = "At 16,000 GPUs something fails every three hours, and one dead rank stops the job."


def import_model(name: str, vocab_size: int) -> gpt.Model:
    published = gpt.Pretrained(name)
    model = published.config().build(vocab_size).eval()
    fill = published.initialiser(model)
    for parameter_name, parameter in model.named_parameters():
        fill(parameter_name, parameter)
    return model


def compare(title: str, model: gpt.Model, tokens: Tensor, source: str) -> None:
    """Print how far `model` is from the model that `transformers` loads from `source`."""
    their_ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT).input_ids
    their_model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    print(f"{title}; the same ids: {[their_ids] == tokens.tolist()}")
    for dtype in torch.float32, torch.float64:
        ours = model.to(dtype).logits(tokens)
        theirs = their_model.to(dtype)(tokens).logits
        gap = (theirs - ours).abs().max()
        print(f"  {dtype}: logits of up to {ours.abs().max():.0f} differ by {gap:.1e}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.published", description=__doc__)
    parser.add_argument("name", help="a model on the Hugging Face Hub, or its folder")
    name = parser.parse_args().name

    torch.set_num_threads(1)
    tokenizer = data.make_tokenizer(name, ())
    model = import_model(name, tokenizer.vocab_size)
    (ids,) = tokenizer.encode([TEXT])
    tokens = torch.tensor([[*tokenizer.begin_of_text, *ids.tolist()]])
    with tempfile.TemporaryDirectory() as folder:
        hub_tokenizer = tokenizer.to_hub()
        gpt.export(
            model,
            tokenizer.vocab_size,
            hub_tokenizer,
            tokenizer.end_of_text,
            Path(folder),
            configs=tokenizer.hub_configs(),
        )
        compare("imported", model, tokens, name)
        compare("exported", model, tokens, folder)


if __name__ == "__main__":
    main()
