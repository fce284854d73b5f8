"""Models in Hugging Face's layout, read and written without `transformers`, and with no pickle."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import tokenizers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpt.base import Model, ModelConfig, ModelError
from gpt.models import architectures

_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Pretrained:
    """A model on the Hub, or in a folder."""

    name: str
    revision: str | None = None

    def pinned(self) -> Self:
        """The same, named so that it means these very files later and from elsewhere."""
        with self._reading():
            folder = self._file("config.json").parent
        if Path(self.name).expanduser().is_dir():
            return replace(self, name=str(folder.resolve()))
        return replace(self, revision=folder.name)  # the cache has a folder for each commit

    def config(self) -> ModelConfig:
        with self._reading():
            published = json.loads(self._file("config.json").read_bytes())
            if (arch := published.get("model_type")) not in (known := architectures()):
                raise ModelError(f"it is a {arch}, and ftgpt has {', '.join(known)}")
            return known[arch].from_hub(published)

    def tokenizer(self) -> str | None:
        """Its name as a `data.tokenizer`. None for a folder that has no tokenizer."""
        folder = Path(self.name).expanduser()
        return None if folder.is_dir() and not (folder / "tokenizer.json").exists() else self.name

    def weight_files(self) -> dict[str, Path]:
        """The file of each tensor. Downloads what is not in the cache."""
        with self._reading():
            try:
                files = [self._file(_WEIGHTS)]
            except FileNotFoundError as error:
                try:
                    index = json.loads(self._file(f"{_WEIGHTS}.index.json").read_bytes())
                except FileNotFoundError:
                    raise ModelError(f"{error}; ftgpt loads no pickled weights") from None
                files = [self._file(Path(name).name) for name in {*index["weight_map"].values()}]
            return {name: file for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118

    def initialiser(self, model: Model) -> Callable[[str, Tensor], None]:
        """What fills one whole parameter, as `init_tensor` does, but from the files."""
        files = self.weight_files()

        def read(name: str) -> Tensor:
            # A model that was saved without its head lacks the first part of each name.
            if (key := name if name in files else name.partition(".")[2]) not in files:
                raise ModelError(f"it has no tensor {name}")
            with safe_open(files[key], "pt") as file:
                return file.get_tensor(key)

        def fill(name: str, tensor: Tensor) -> None:
            with self._reading():
                if (value := model.weight_from_hub(name, read)).shape != tensor.shape:
                    raise ModelError(f"{name} is {[*value.shape]}, and here {[*tensor.shape]}")
            tensor.copy_(value)

        return fill

    def _file(self, name: str) -> Path:
        if (folder := Path(self.name).expanduser()).is_dir():
            if not (folder / name).is_file():
                raise FileNotFoundError(f"it has no {name}")
            return folder / name
        if self.name.startswith(("/", ".", "~")):
            raise ModelError("there is no such folder")
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except huggingface_hub.errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(f"it has no {name}") from error

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client, JSON and safetensors share no base class
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"cannot load hf:{self.name}: {cause}") from error


def export(
    model: Model, vocab_size: int, tokenizer: tokenizers.Tokenizer | None, end: int, folder: Path
) -> None:
    """Write what `from_pretrained` needs into an existing folder. `end` is the end-of-text id."""
    config = {"model_type": model.config.arch, **model.config.to_hub(vocab_size)}
    weights = {name: tensor.contiguous() for name, tensor in model.weights_to_hub().items()}
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    # Documents follow one another, so the token that ends one is also the one that begins one.
    ids = dict.fromkeys(
        ["bos_token_id", "eos_token_id", "pad_token_id"], end if tokenizer else None
    )
    files = {
        "config.json": config | ids | {"pad_token_id": None, "dtype": dtype},
        "generation_config.json": ids | {"max_length": model.config.block_size},
    }
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
        files["tokenizer_config.json"] = {
            # The general class takes tokenizer.json as it is. GPT-2's or Llama's would rebuild it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(["bos_token", "eos_token"], tokenizer.id_to_token(end)),
            "model_max_length": model.config.block_size,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    save_file(weights, folder / _WEIGHTS, metadata={"format": "pt"})
    (folder / _WEIGHTS).chmod((folder / "config.json").stat().st_mode)  # it is made private
