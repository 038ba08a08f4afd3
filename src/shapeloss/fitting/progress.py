"""Progress bars that one flag turns off."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Progress:
    """Wraps a loop in a bar, if `shown`."""

    shown: bool

    def __call__(self, items: Iterable[Item], title: str) -> Iterable[Item]:
        if not self.shown:
            return items
        from tqdm.auto import tqdm

        return tqdm(items, desc=title, leave=False)
