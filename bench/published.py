"""Logits here and in `transformers`, both ways: `python -m bench.published HUB_NAME`."""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import data
import gpt

TEXT = "At 16,000 GPUs something fails every three hours, and one dead rank stops the job."


@torch.no_grad()
def main(name: str) -> None:
    torch.set_num_threads(1)
    published, tokenizer = gpt.Pretrained(name), data.make_tokenizer(name, ())
    model = published.config().build(tokenizer.vocab_size).eval()
    fill = published.initialiser(model)
    for key, parameter in model.named_parameters():
        fill(key, parameter)
    tokens = torch.tensor([tokenizer.encode([TEXT])[0].tolist()])
    with tempfile.TemporaryDirectory() as out:
        gpt.export(
            model, tokenizer.vocab_size, tokenizer.to_hub(), tokenizer.end_of_text, Path(out)
        )
        for direction, source in ("imported", name), ("exported", out):
            ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT).input_ids
            theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            print(f"{direction}; the same ids: {[ids] == tokens.tolist()}")
            for dtype in torch.float32, torch.float64:
                ours = model.to(dtype).logits(tokens)
                gap = (theirs.to(dtype)(tokens).logits - ours).abs().max()
                print(f"  {dtype}: logits of up to {ours.abs().max():.0f} differ by {gap:.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
