"""The saved values that are not tensors, as JSON.

JSON has no tuples or sets, and only strings for keys, but schedulers and loops use them all. Such a
value is saved as `{"ft.type": NAME, "items": [...]}`. Any other is saved as it is.
"""

import collections
from typing import Any

_TYPE = "ft.type"
_TYPES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
}


def encode(value: Any) -> Any:
    """Return a deep copy of `value` that JSON can hold. Raises TypeError if there is none."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {_TYPE: "tuple", "items": encode(list(value))}
    if type(value) is set:
        return {_TYPE: "set", "items": encode(sorted(value, key=repr))}
    if not isinstance(value, dict):
        raise TypeError(f"it holds a {type(value).__name__}")
    kind = "Counter" if isinstance(value, collections.Counter) else "dict"
    if kind == "dict" and all(isinstance(key, str) and key != _TYPE for key in value):
        return {key: encode(item) for key, item in value.items()}
    return {_TYPE: kind, "items": encode([list(pair) for pair in value.items()])}


def decode(saved: Any) -> Any:
    """Undo `encode`."""
    if isinstance(saved, list):
        return [decode(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    if _TYPE in saved:
        return _TYPES[saved[_TYPE]](decode(saved["items"]))
    return {key: decode(item) for key, item in saved.items()}
