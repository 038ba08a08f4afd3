"""Arms by name. `boundary,weight=0.1` names the arm `boundary` with one option changed."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from benchmarks.accuracy.arm import Arm

Recipe = Callable[..., Arm]


class Entry(NamedTuple):
    """How to build an arm, and the tasks on which it runs unless it is asked for by name."""

    recipe: Recipe
    tasks: Collection[str]


ARMS: dict[str, Entry] = {}


def register(tasks: Collection[str]) -> Callable[[Recipe], Recipe]:
    """Register a function under its own name, with hyphens. Its keywords are the arm's options."""

    def add(recipe: Recipe) -> Recipe:
        ARMS[recipe.__name__.replace("_", "-")] = Entry(recipe, tasks)
        return recipe

    return add


def get_arm(name: str) -> Arm:
    """Build a registered arm. Numbers, `true` and `false` are read as JSON, the rest as text."""
    recipe, *settings = name.split(",")
    if recipe not in ARMS:
        raise ValueError(f"There is no arm {recipe!r}. Choose from {', '.join(ARMS)}.")
    options = {key: _value(text) for key, _, text in (item.partition("=") for item in settings)}
    return replace(ARMS[recipe].recipe(**options), name=name)


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
