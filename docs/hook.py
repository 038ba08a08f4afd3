"""An MkDocs hook that makes pages of the README, the changelog and the notebooks.

Every link is written to work in the repository. Here it is redirected to its place in the site.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# Each file outside docs/ that becomes a page, and where that page would lie.
PAGES = {
    ROOT / "README.md": DOCS / "index.md",
    ROOT / "CHANGELOG.md": DOCS / "changelog.md",
    **{path: DOCS / "examples" / f"{path.stem}.md" for path in ROOT.glob("examples/*.ipynb")},
}
LINK = re.compile(r"(!?\[([^\[\]]*)\])\(([\w./-]+)(#[\w-]+)?\)")


def on_files(files, config):
    def add(path, content):
        files.append(File.generated(config, path.relative_to(DOCS).as_posix(), content=content))

    for source, page in PAGES.items():
        if source.suffix == ".ipynb":
            text, resources = MarkdownExporter().from_filename(source, {"unique_key": source.stem})
            for name, picture in resources["outputs"].items():
                add(page.with_name(name), picture)
        else:
            text = source.read_text(encoding="utf-8")
        add(page, text)


def on_page_markdown(markdown, page, **_):
    here = DOCS / page.file.src_uri
    source = next((source for source, path in PAGES.items() if path == here), here)

    def redirect(link):
        label, text, target, anchor = link.groups("")
        path = (source.parent / target).resolve()
        if not path.exists():
            return link[0]  # a notebook's picture, or a broken link for MkDocs to report
        path = PAGES.get(path, path)
        if DOCS not in path.parents:
            return text  # source code, which the site does not hold
        return f"{label}({Path(os.path.relpath(path, here.parent)).as_posix()}{anchor})"

    return LINK.sub(redirect, markdown)
