"""Downloads a tokenizer's files from the Hugging Face Hub, all from one commit."""

import logging
from pathlib import Path

from data.readers.tokenizer_configs import CHAT_TEMPLATE, FILES, MORE_CHAT_TEMPLATES
from ft.base import remote

log = logging.getLogger(__name__)


def download(name: str) -> Path:
    """Return the folder with the files of `OWNER/NAME[@REVISION]`. Its name is the commit."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    first = _file(repository, "tokenizer.json", revision or None)
    wanted = list(FILES)
    if first is None:
        wanted += ["vocab.json", "merges.txt"]
        first = _file(repository, "tokenizer_config.json", revision or None)
        first = first or _file(repository, "config.json", revision or None)
    if first is None:
        raise FileNotFoundError("found no model with a tokenizer")
    folder = first.parent
    found = [file for file in wanted if _file(repository, file, folder.name)]

    if is_offline():
        if "tokenizer_config.json" not in found:
            log.warning(
                "HF_HUB_OFFLINE is set, and the Hub's cache has no tokenizer_config.json of %s. "
                "If the Hub has one, the special tokens and the chat template may be wrong",
                name,
            )
    elif CHAT_TEMPLATE in found:
        remote.retrying(
            lambda: huggingface_hub.snapshot_download(
                repository,
                revision=folder.name,
                allow_patterns=[CHAT_TEMPLATE, MORE_CHAT_TEMPLATES],
            )
        )
    return folder


def is_offline() -> bool:
    """Return whether HF_HUB_OFFLINE is set. A file that was never fetched then seems absent."""
    import huggingface_hub

    return huggingface_hub.constants.HF_HUB_OFFLINE


def _file(repository: str, file: str, revision: str | None) -> Path | None:
    """Return a file's local path, or None if there is no such file. An outage is raised."""
    import huggingface_hub

    if revision:  # the cache also remembers which files a commit lacks
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        is_commit = len(revision) == 40
        if is_commit and cached is not None:
            return Path(cached) if isinstance(cached, str) else None

    def fetch() -> str:
        return huggingface_hub.hf_hub_download(repository, file, revision=revision)

    try:
        return Path(remote.retrying(fetch))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        # A mirror may answer 404 without the header by which the library knows a missing file.
        response = getattr(error.__cause__, "response", None)
        is_missing = response is not None and response.status_code == 404
        if is_missing or is_offline():
            return None
        raise
