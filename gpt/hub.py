"""Reads models in Hugging Face's layout. For ftgpt's own, it does not import `transformers`.

Weights are always safetensors. Pickled weights are never loaded, because a pickle can run code.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ft.base import remote
from gpt import hub_tensors
from gpt.base import Model, ModelConfig, ModelError
from gpt.models import architectures
from gpt.models.any_causal_lm import TransformersConfig

WEIGHTS_FILE = "model.safetensors"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")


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

    def config(self, arch: str | None = None) -> ModelConfig:
        """Return the ftgpt config that matches the model's `config.json`.

        That is one of ftgpt's own architectures if it has all of the model's options, and if `arch`
        is not `transformers`. Otherwise it is the model of `transformers`.
        """
        with self._as_model_error():
            try:
                published = self._json("config.json")
            except FileNotFoundError:
                self._refuse_an_adapter()
                raise
            own = architectures().get(str(published.get("model_type")))
            if own and arch != TransformersConfig.arch:
                with contextlib.suppress(ModelError):
                    return _checked(own.from_hub(published))
            return _checked(TransformersConfig.from_hub(published))

    def tokenizer(self) -> str | None:
        """Return the `data.tokenizer` for this model, or None for a folder with no tokenizer."""
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES):
            return None
        return self.name

    def weight_files(self) -> dict[str, Path]:
        """Map each tensor's name to its file. Downloads the files that are not in the cache."""
        with self._as_model_error():
            files = self._safetensors_files()
            return {name: file for file in files for name in hub_tensors.tensor_names(file)}

    def check_weights(self, model: Model) -> None:
        """Refuse the files, unless `model` becomes the published model when they fill it.

        The model may be on the meta device. Downloads the files that are not in the cache.
        """
        with self._as_model_error():
            self._refuse_an_adapter()
            files = hub_tensors.files_by_tensor(self._safetensors_files())
            if isinstance(model.config, TransformersConfig):
                model.config.published_weights(files).check()
            else:
                hub_tensors.check_tensors(model, files)

    def initialiser(self, model: Model, *, check: bool = True) -> Callable[[str, Tensor], None]:
        """Return a function like `model.init_tensor` that fills a parameter from the files.

        Args:
            model: The model whose parameters are to be filled.
            check: Whether to call `check_weights` first.
        """
        if check:
            self.check_weights(model)
        files = self.weight_files()
        if isinstance(model.config, TransformersConfig):
            value_of = model.config.published_weights(files).value
        else:
            value_of = functools.partial(hub_tensors.read_parameter, model, files=files)

        def fill(name: str, tensor: Tensor) -> None:
            with self._as_model_error():
                tensor.copy_(value_of(name))

        return fill

    def _refuse_an_adapter(self) -> None:
        """`transformers` would add an adapter to the weights, even to those that lie beside it."""
        # A model that is in the cache stays usable while the Hub is away.
        with contextlib.suppress(FileNotFoundError, remote.UnreachableError):
            self._file("adapter_config.json")
            raise ModelError(
                "its adapter_config.json makes it a PEFT adapter. Merge it into its base model "
                "with PEFT's merge_and_unload(), and save the result in a new folder"
            )

    def _safetensors_files(self) -> list[Path]:
        """Return the model's one file of weights, or else the files that its index lists."""
        try:
            return [self._file(WEIGHTS_FILE)]
        except (FileNotFoundError, remote.UnreachableError) as error:
            try:  # even if the Hub is away, the cache may have the index
                index = self._json(f"{WEIGHTS_FILE}.index.json")
            except FileNotFoundError:
                if isinstance(error, remote.UnreachableError):
                    raise error from None
                raise ModelError(f"{error}; ftgpt loads no pickled weights") from None
        if not index.get("weight_map"):
            raise ModelError(f"its {WEIGHTS_FILE}.index.json has no weight_map")
        # Only the last part of each path is used, so an index cannot point outside its folder.
        names = {Path(path).name for path in index["weight_map"].values()}
        return [self._file(name) for name in sorted(names)]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._file(name).read_bytes())
        except json.JSONDecodeError as error:
            raise ModelError(f"its {name} is not JSON: {error}") from error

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
            # A mirror may answer 404 without the header by which the library knows a missing file.
            is_not_found = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            response = getattr(error.__cause__, "response", None)
            if is_not_found and response is not None and response.status_code == 404:
                raise FileNotFoundError(f"it has no {name}") from error
            remote.raise_if_outage(error, f"the Hub for hf:{self.name}")
            raise

    @contextlib.contextmanager
    def _as_model_error(self) -> Iterator[None]:
        """Turn any exception into a one-line `ModelError` that names this model."""
        try:
            yield
        except remote.UnreachableError:
            raise
        except Exception as error:  # errors of the Hub, JSON and safetensors share no base class
            raise ModelError(f"cannot load hf:{self.name}: {_first_line(error)}") from error


def _checked(config: ModelConfig) -> ModelConfig:
    if problem := next(config.problems(), None):
        raise ModelError(problem)
    return config


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
