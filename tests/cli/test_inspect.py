import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from phantoms import fit_kidneys
from PIL import Image


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_stands_alone_and_keeps_names_as_text(shapeloss, dims):
    names = [f"<script>alert({seed})</script> & $é$.png" for seed in range(5)]
    model = fit_kidneys(dims, 5, names=names, modes=2, cells=1000, pose="moments")
    model.save("a&b.safetensors")
    assert f"5, in {dims}D" in shapeloss("inspect", "a&b.safetensors")

    page = Page("a&b.html")
    assert "script" not in page.tags
    ranked = [names[row] for row in np.argsort(-model.summary.held_out_scores)]
    assert [text for text in page.texts if text in names] == ranked
    assert len(page.links) == 10  # the mean, two modes, the variance, the Dice and five masks
    for link in page.links:
        content = base64.b64decode(link.removeprefix("data:image/png;base64,"), validate=True)
        assert np.asarray(Image.open(io.BytesIO(content)).convert("L")).std() > 5


@pytest.mark.parametrize(("content", "cause"), [(None, "no shape model file"), (b"PK", "damaged")])
def test_what_is_no_model_is_named(shapeloss, content, cause):
    if content:
        Path("a.safetensors").write_bytes(content)
    assert cause in shapeloss("inspect", "a.safetensors", fails=True)


def test_the_report_never_replaces_the_model(shapeloss, model_2d):
    model_2d.save("model.html")
    assert "one of the inputs" in shapeloss("inspect", "model.html", fails=True)
