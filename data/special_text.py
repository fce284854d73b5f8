"""Text that spells a special token, such as `<|endoftext|>` between the stories of one file."""

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from data.corpus import INDEX
from data.readers.text import Piece
from ft.base import durable

log = logging.getLogger(__name__)

_RECORD = "special-text-1.json"  # the 1 is this file's format


def noting_the_first(
    batches: Iterable[list[Piece]], special_tokens: Sequence[str], folder: Path
) -> Iterator[list[Piece]]:
    """Yield the batches, and record the first special token that one spells in `folder`."""
    pattern = _pattern_for(special_tokens)
    is_found = False
    for batch in batches:
        if not is_found and (match := pattern.search("\0".join([piece.text for piece in batch]))):
            is_found = True
            if not durable.exists_now(folder / INDEX):
                durable.write_if_absent(folder / _RECORD, json.dumps({"token": match[0]}))
        yield batch


def warn_if_noted(folder: Path) -> None:
    """Say that the corpus in `folder` has a special token's spelling as ordinary text."""
    with contextlib.suppress(FileNotFoundError, ValueError):  # the tokens do not depend on it
        token = json.loads((folder / _RECORD).read_bytes())["token"]
        log.warning(
            "the text spells the special token %s, which is tokenized as ordinary text. To get "
            "the token's own id, start a new run with data.parse_special_tokens=true, or in a "
            "mixture with +data.mix.NAME.parse_special_tokens=true",
            token,
        )


def keep_whole(pieces: Iterable[Piece], special_tokens: Sequence[str]) -> Iterator[Piece]:
    """Move each cut that falls inside a special token to that token's end."""
    pattern = _pattern_for(special_tokens)
    reach = max(map(len, special_tokens))
    unfinished = ""  # the previous piece, if its document goes on
    for piece in pieces:
        if unfinished:
            text = unfinished + piece.text
            cut = len(unfinished)
            for match in pattern.finditer(text, max(cut - reach, 0), cut + reach):
                if match.start() < cut < match.end():
                    cut = match.end()
            if cut < len(text):
                yield Piece(text[:cut], ends_document=False)
                text = text[cut:]
            piece = Piece(text, piece.ends_document)
        unfinished = "" if piece.ends_document else piece.text
        if piece.ends_document:
            yield piece


def _pattern_for(special_tokens: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(special_tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))
