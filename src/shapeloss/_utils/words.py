"""Wording that reports share."""


class Remark(str):
    """A phrase of a report, with a `code` for programs, which need not read its English.

    Examples:
        >>> remark = Remark("1 stray piece", "stray")
        >>> f"found {remark}", remark.code
        ('found 1 stray piece', 'stray')
    """

    code: str

    def __new__(cls, text: str, code: str = "") -> "Remark":
        remark = super().__new__(cls, text)
        remark.code = code
        return remark

    def after(self, prefix: str) -> "Remark":
        """The same, with some words in front."""
        return Remark(prefix + self, self.code)


def plural(count: int, noun: str) -> str:
    """Such as `"2 holes"`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
