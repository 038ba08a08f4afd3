"""Wording that reports share."""


def plural(count: int, noun: str) -> str:
    """Such as `"2 holes"`."""
    return f"{count} {noun}{'s' * (count != 1)}"
