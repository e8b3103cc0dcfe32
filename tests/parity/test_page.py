from collections import OrderedDict
from html.parser import HTMLParser

import numpy as np
import optax
import torch
from flax import nnx

import parity


class Page(HTMLParser):
    def __init__(self, report, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        report.save_html(path)
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_a_layer_named_script_is_text_and_nothing_is_fetched(tmp_path):
    original = torch.nn.Sequential(OrderedDict({"<script>": torch.nn.LayerNorm(4)}))
    port = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    report = parity.compare_modules(original, port, np.eye(4), rename={"<script>": "0"})
    report.title = report.findings[0].where + "<img src=x>"
    report.notes.append("<iframe>")
    page = Page(report, tmp_path / "page.html")
    assert "First divergence: <script>" in page.text
    assert "Error by layer" in page.text
    assert not page.tags & {"script", "img", "iframe", "link"}
    assert not page.attributes & {"src", "href"}
    assert "url(" not in page.text


def test_an_optimizers_page_draws_the_error_by_step(tmp_path):
    report = parity.compare_optimizers(
        lambda p: torch.optim.SGD(p, 0.1), optax.sgd(np.nan), steps=1
    )
    page = Page(report, tmp_path / "page.html")
    assert "polyline" in page.tags
    assert "First step that differs: 1" in page.text
