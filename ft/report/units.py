"""Formats times and logged text for a person to read."""


def duration(seconds: float) -> str:
    """Format a time in a unit that suits it, such as `29.7 ms` or `3.1 h`."""
    for unit, unit_s in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.1f} {unit}"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if 0 < seconds < 0.9995:  # any more would round to "1e+03 ms"
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.0f} s"


def printable(line: str) -> str:
    """Escape what a terminal should not be sent, such as control codes and lone surrogates."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
