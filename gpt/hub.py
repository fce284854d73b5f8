"""Reads and writes models in Hugging Face's layout, without importing `transformers`.

Weights are always safetensors. Pickled weights are never loaded, because a pickle can run code.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tokenizers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpt.base import Model, ModelConfig, ModelError
from gpt.models import architectures

_WEIGHTS = "model.safetensors"


class HubUnreachableError(ModelError):
    """The Hub has not answered. The name may be right, so the same command may work later."""


@dataclass(frozen=True)
class Pretrained:
    """A model on the Hugging Face Hub, or in a local folder with the same layout.

    Files are downloaded when they are first needed. Any problem is raised as a `ModelError`.

    Args:
        name: The model's name on the Hub, or its folder.
        revision: A commit, branch or tag on the Hub. By default, the newest commit.
    """

    name: str
    revision: str | None = None

    def pinned(self) -> Self:
        """Return this model with an absolute path or an exact commit.

        The result still means the same model after the Hub or the working directory has changed.
        """
        with self._as_model_error():
            folder = self._file("config.json").parent
        if Path(self.name).expanduser().is_dir():
            return replace(self, name=str(folder.resolve()))
        return replace(self, revision=folder.name)  # the Hub's cache names folders by their commit

    def config(self) -> ModelConfig:
        """Return the ftgpt config that matches the model's `config.json`."""
        with self._as_model_error():
            published = json.loads(self._file("config.json").read_bytes())
            arch = published.get("model_type")
            known = architectures()
            if arch not in known:
                raise ModelError(f"it is a {arch}, and ftgpt has {', '.join(known)}")
            return known[arch].from_hub(published)

    def tokenizer(self) -> str | None:
        """Return the `data.tokenizer` for this model, or None for a folder with no tokenizer."""
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not (folder / "tokenizer.json").exists():
            return None
        return self.name

    def weight_files(self) -> dict[str, Path]:
        """Map each tensor's name to its file. Downloads the files that are not in the cache."""
        with self._as_model_error():
            file_of_tensor: dict[str, Path] = {}
            for file in self._safetensors_files():
                names = safe_open(file, "pt").keys()
                file_of_tensor |= dict.fromkeys(names, file)
            return file_of_tensor

    def _safetensors_files(self) -> list[Path]:
        """Return the model's one file of weights, or else the files that its index lists."""
        try:
            return [self._file(_WEIGHTS)]
        except (FileNotFoundError, HubUnreachableError) as error:
            try:  # even if the Hub is away, the cache may have the index
                index = json.loads(self._file(f"{_WEIGHTS}.index.json").read_bytes())
            except FileNotFoundError:
                if isinstance(error, HubUnreachableError):
                    raise error from None
                raise ModelError(f"{error}; ftgpt loads no pickled weights") from None
        # Only the last part of each path is used, so an index cannot point outside its folder.
        return [self._file(Path(path).name) for path in set(index["weight_map"].values())]

    def initialiser(self, model: Model) -> Callable[[str, Tensor], None]:
        """Return a function like `model.init_tensor` that fills a parameter from the files."""
        files = self.weight_files()

        def read(name: str) -> Tensor:
            # A model that was saved without its head has `h.0...` in place of `transformer.h.0...`.
            key = name if name in files else name.partition(".")[2]
            if key not in files:
                raise ModelError(f"it has no tensor {name}")
            with safe_open(files[key], "pt") as file:
                return file.get_tensor(key)

        def fill(name: str, tensor: Tensor) -> None:
            with self._as_model_error():
                value = model.weight_from_hub(name, read)
                if value.shape != tensor.shape:
                    raise ModelError(f"{name} is {[*value.shape]}, and here {[*tensor.shape]}")
            tensor.copy_(value)

        return fill

    def _file(self, name: str) -> Path:
        """Return the local path of one of the model's files, or raise `FileNotFoundError`."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            if not (folder / name).is_file():
                raise FileNotFoundError(f"it has no {name}")
            return folder / name
        if self.name.startswith(("/", ".", "~")):
            raise ModelError("there is no such folder")
        import huggingface_hub

        try:  # this call retries by itself, unless the cache has the file
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except huggingface_hub.errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(f"it has no {name}") from error
        except Exception as error:
            if cause := _outage_behind(error):
                raise HubUnreachableError(
                    f"cannot reach the Hub for hf:{self.name}: {_first_line(cause)}"
                ) from error
            raise

    @contextlib.contextmanager
    def _as_model_error(self) -> Iterator[None]:
        """Turn any exception into a one-line `ModelError` that names this model."""
        try:
            yield
        except HubUnreachableError:
            raise
        except Exception as error:  # errors of the Hub, JSON and safetensors share no base class
            raise ModelError(f"cannot load hf:{self.name}: {_first_line(error)}") from error


def _outage_behind(error: BaseException | None) -> BaseException | None:
    """Follow an error's causes. huggingface_hub reports an outage as a file that was not found."""
    while error:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return error if status >= 500 or status in (408, 429) else None
        # By name, because huggingface_hub's versions have this error from different packages.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return error
        error = error.__cause__
    return None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def export(
    model: Model, vocab_size: int, tokenizer: tokenizers.Tokenizer | None, end: int, folder: Path
) -> None:
    """Write the files that `from_pretrained` of `transformers` needs.

    Args:
        model: An unsharded model. Its weights are written in the dtype that they have.
        vocab_size: The number of ids that the tokenizer has.
        tokenizer: The tokenizer to write with the model, or None.
        end: The end-of-text id. It is ignored if there is no tokenizer.
        folder: An existing folder to write into.
    """
    config = {"model_type": model.config.arch, **model.config.to_hub(vocab_size)}
    weights = {name: tensor.contiguous() for name, tensor in model.weights_to_hub().items()}
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    block_size = model.config.block_size
    # In training, documents follow one another. So the token that ends one also begins the next.
    end_id = end if tokenizer else None
    special_ids = {"bos_token_id": end_id, "eos_token_id": end_id}

    config |= special_ids | {"pad_token_id": None, "dtype": dtype}
    generation_config = special_ids | {"pad_token_id": end_id, "max_length": block_size}
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", generation_config)
    if tokenizer:
        _export_tokenizer(tokenizer, end, block_size, folder)
    save_file(weights, folder / _WEIGHTS, metadata={"format": "pt"})
    # safetensors makes its file readable only by its owner. Give it the other files' permissions.
    (folder / _WEIGHTS).chmod((folder / "config.json").stat().st_mode)


def _export_tokenizer(
    tokenizer: tokenizers.Tokenizer, end: int, block_size: int, folder: Path
) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        # This general class loads tokenizer.json unchanged. GPT-2's or Llama's would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.id_to_token(end),
        "eos_token": tokenizer.id_to_token(end),
        "model_max_length": block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    _write_json(folder / "tokenizer_config.json", config)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
