"""Hides the credentials in URLs, before a text or a setting is stored or shown.

A URL may have a user and a password before its host, and a token anywhere in its query. No rule can
tell which part of a query is secret, so the whole query is hidden.

A config's shell commands are hidden whole. A webhook's URL is a secret, and a command that is never
stored cannot be run by whoever resumes somebody else's run.
"""

import re
from typing import Any, TypeVar

T = TypeVar("T")

COMMANDS = ("on_event", "health_check")  # keys under `launch`

_HIDDEN = "***"
_HIDDEN_COMMAND = "# not stored"  # to a shell, that is a comment
# People paste passwords that have a slash. But digits after the colon are a port.
_USER = re.compile(r"(?<=://)(?:[^/?\s]+|[^/?\s:]+:(?!\d+[/?])\S+)(?=@)")
# Only for the web: in any other URL, `?` is a part of a glob. Punctuation after it is the text's.
_QUERY = re.compile(r"""(\b(?:https?|ftp)://[^\s?]*\?)\S*[^\s'",.:;)\]}]""", re.IGNORECASE)


def hide(value: T) -> T:
    """Return a copy of a text, or of nested dicts and lists, with `***` for all credentials."""
    hidden: Any = value
    if isinstance(value, str) and "://" in value:
        hidden = _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(_HIDDEN, value))
    elif isinstance(value, dict):
        hidden = {key: hide(item) for key, item in value.items()}
        if isinstance(launch := hidden.get("launch"), dict):
            launch.update({key: _HIDDEN_COMMAND for key in COMMANDS if launch.get(key)})
    elif isinstance(value, list):
        hidden = [hide(item) for item in value]
    return hidden


def are_hidden_in(url: str) -> bool:
    """Return whether `hide` has taken something out of this URL."""
    return f"://{_HIDDEN}@" in url or url.endswith(f"?{_HIDDEN}")
