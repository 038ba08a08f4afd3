"""Every Python block of the README and the manual runs, in order, in one namespace per page."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
# What a page may mention in its code, and the package beyond `[dev]` that it then needs.
NEEDS = {
    "segmentation_models_pytorch": "segmentation_models_pytorch",
    "shapeloss.integrations.nnunet": "nnunetv2",
    "nnunetv2": "nnunetv2",
}


def read_blocks(text):
    """Each block, padded so that a traceback gives its line in the page."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in BLOCK.finditer(text)
    ]


def pages():
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        blocks = read_blocks(path.read_text(encoding="utf-8"))
        packages = [package for word, package in NEEDS.items() if word in "".join(blocks)]
        marks = [pytest.mark.torchvision] if packages else []
        if blocks:
            yield pytest.param(path, blocks, packages, id=path.name, marks=marks)


@pytest.mark.parametrize(("path", "blocks", "packages"), list(pages()))
def test_the_page_runs(path, blocks, packages, tmp_path, monkeypatch):
    for package in packages:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(path), "exec"), namespace)


def test_blocks_are_found_when_indented_and_keep_their_line_numbers():
    page = "```sh\nls\n```\n```python\na = 1\n```\n- item\n\n  ```python\n  b = 2\n  ```\n"
    assert read_blocks(page) == ["\n" * 4 + "a = 1\n", "\n" * 9 + "b = 2\n"]
