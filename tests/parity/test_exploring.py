"""`compare_modules` beyond its example: the faults that it must find, and the alarms it must not raise."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import parity
from parity._cli import main
from tests.helpers.tiny_models import base_model

TOKENS = np.array([[3, 1, 4, 7, 5, 9]])
ONES = np.ones_like(TOKENS)


class Mixer(nn.Module):
    """One head of causal attention, whose positions are counted over the real tokens."""

    def __init__(self, window=None, limit=None, **settings):
        super().__init__()
        self.embed, self.out = nn.Embedding(10, 4), nn.Linear(4, 3, bias=False)
        self.reach, self.limit = window, limit
        vars(self).update(settings)

    def forward(self, tokens, attention_mask):
        x = self.embed(tokens) + attention_mask.cumsum(1).to(self.embed.weight).sin()[..., None]
        gaps = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        visible = (gaps >= 0) & attention_mask.bool()[:, None]
        if self.reach:
            visible = visible & (gaps < self.reach)
        y = self.out((x @ x.mT).masked_fill(~visible, -1e30).softmax(-1) @ x)
        return y.clamp(max=self.limit) if self.limit else y


def mixer(
    window=None, limit=None, positions=lambda mask: mask.cumsum(1), then=lambda y: y, hide=-1e30
):
    def apply(params, tokens, mask):
        x = params["embed"]["weight"][tokens]
        x += jnp.sin(positions(mask).astype(x.dtype))[..., None]
        gaps = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        visible = (gaps >= 0) & (mask[:, None] != 0)
        if window:
            visible &= gaps < window  # the window
        y = jax.nn.softmax(x @ x.mT + jnp.where(visible, 0, hide)) @ x @ params["out"]["weight"].T
        return then(jnp.minimum(y, limit) if limit else y)

    return apply, {
        "embed": {"weight": np.zeros((10, 4), "f4")},
        "out": {"weight": np.zeros((3, 4), "f4")},
    }


def check(original, port, *args, **options):
    return parity.compare_modules(original, port, *(args or (TOKENS, ONES)), **options)


def test_a_right_port_agrees_with_nothing_untested():
    report = check(Mixer(window=20, limit=9.0), mixer(window=20, limit=9.0))
    assert (report.verdict, report.untested, report.counterexample) == ("agree", [], None)


@pytest.mark.parametrize(("ours", "theirs"), [(20, 21), (300, None), (None, 40)])
def test_a_window_is_found_with_its_shortest_length_and_its_line(ours, theirs):
    original, port, first = Mixer(window=ours), mixer(window=theirs), (ours or theirs) + 1
    report = check(original, port)
    assert f"agree up to {first - 1} tokens, and differ from {first}" in report.notes[0]
    assert report.counterexample[0].shape == (1, first)
    assert check(original, port, *report.counterexample, explore=False).verdict == "differ"
    site = report.origin.right if theirs else report.origin.left
    assert "gaps < " in site.source[0]


@pytest.mark.slow
def test_positions_that_wrap_round_are_found():
    report = check(Mixer(), mixer(positions=lambda mask: mask.cumsum(1) % 256))
    assert "differ from 256" in report.notes[0]


def test_a_fault_at_exactly_a_settings_length_is_found():
    port = mixer(then=lambda y: y * (1 + (y.shape[1] == 40)))
    assert "differ on exactly 40" in check(Mixer(chunk_size=40), port).notes[0]


@pytest.mark.parametrize(
    ("positions", "shape"),
    [
        (lambda mask: mask[:1].cumsum(1), (3, 6)),
        (lambda mask: (mask if mask.shape[1] < 99 else 1 + 0 * mask).cumsum(1), (1, 130)),
    ],
)
def test_padding_is_tried_on_several_rows_and_on_the_long_one(positions, shape):
    assert check(Mixer(), mixer(positions=positions)).counterexample[1].shape == shape


def test_without_exploring_the_report_says_so():
    report = check(Mixer(window=20), mixer(), explore=False)
    assert report.ok
    assert "Untested: Only the example" in str(report)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"sliding_window": 10**6, "max_position_embeddings": 10**6}, "`sliding_window=1000000`"),
        ({"window": 5000}, "5000 at test_exploring.py"),
        ({"window": 50, "max_seq_len": 32}, "declares `max_seq_len=32`"),
    ],
)
def test_a_length_that_is_out_of_reach_is_named(settings, named):
    report = check(Mixer(**settings), mixer())
    assert report.ok
    assert named in "".join(report.untested)


def test_rows_that_mix_are_found_on_two():
    report = check(Mixer(), mixer(then=lambda y: y.mean(0) + 0 * y))
    assert (report.verdict, report.counterexample[0].shape) == ("differ", (2, 6))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [ONES, ONES == 0])
def test_a_mask_of_any_name_is_padded(flags):
    flip = (lambda x: ~x) if flags.dtype == bool else (lambda x: x)

    def report_for(port):
        calls = lambda m, i, a: m(i, flip(a).long()), lambda m, i, a: m(i, flip(a).astype(int))
        return check(Mixer(), port, TOKENS, flags, calls=calls)

    assert report_for(mixer()).ok
    wrong = report_for(mixer(positions=lambda mask: jnp.ones_like(mask).cumsum(1)))
    assert "a pads a row on the left" in wrong.notes[0]


def test_positions_that_ignore_padding_are_found():
    report = check(Mixer(), mixer(positions=lambda mask: jnp.ones_like(mask).cumsum(1)))
    assert "attention_mask pads a row on the left" in report.notes[0]
    assert report.counterexample[1].tolist() == [[0, 0, 0, 1, 1, 1]]


def test_an_output_that_padded_positions_enter_is_left_out():
    def with_mean(model, input_ids, attention_mask):
        y = model(input_ids, attention_mask)
        return y, y.mean(1)

    assert check(Mixer(), mixer(hide=-1e9), calls=(with_mean, with_mean)).ok


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "theirs"), [(9.0, None), (None, 9.0), (9.0, 9.5)])
def test_a_clamp_that_the_example_does_not_reach_is_found(ours, theirs):
    report = check(Mixer(limit=ours), mixer(limit=theirs))
    assert report.verdict == "differ"
    assert "pass the bound 9" in report.notes[0]


def test_large_weights_that_overcome_a_finite_mask_raise_no_alarm():
    tokens = np.arange(20)[None] % 10
    report = check(Mixer(limit=1e7), mixer(limit=1e7, hide=-1e4), tokens, np.ones_like(tokens))
    assert report.ok
    assert "the bound 1e+07" in "".join(report.untested)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("port", "reason"),
    [
        (
            mixer(positions=lambda m: jnp.arange(17)[m.cumsum(1)]),
            "on 17 the port reads past the end",
        ),
        (mixer(then=lambda y: y.reshape(1, 6, 3)), "on 7 the port raises"),
    ],
)
def test_a_port_that_is_built_for_some_shapes_raises_no_alarm(port, reason):
    report = check(Mixer(), port)
    assert report.ok
    assert reason in "".join(report.untested)


def test_a_mask_that_the_port_closes_over_raises_no_alarm():
    mask, (apply, params) = np.array([[1, 1, 1, 1, 0, 0]]), mixer()
    report = check(Mixer(), (lambda p, tokens, _: apply(p, tokens, mask), params), TOKENS, mask)
    assert report.ok
    assert "does not read attention_mask" in "".join(report.untested)


def test_a_difference_at_padded_positions_gets_the_accept_that_allows_it():
    mask, port = np.array([[0, 0, 1, 1, 1, 1]]), mixer(hide=-1e4)
    report = check(Mixer(), port, TOKENS, mask)
    assert report.findings[0].cause == "padded_positions"
    assert "only_at=attention_mask" in report.hints[0]
    accept = parity.Accept(only_at=mask)
    assert check(Mixer(), port, TOKENS, mask, accept=accept).ok
    assert not check(Mixer(), mixer(window=3), TOKENS, mask, accept=accept).ok


def test_only_at_must_be_a_mask_that_fits():
    with pytest.raises(ValueError, match="at least one 1"):
        parity.Accept(only_at=np.zeros(3))
    with pytest.raises(ValueError, match="fits no output"):
        parity.compare(torch.sin, jnp.sin, np.ones(4), accept=parity.Accept(only_at=np.ones(3)))


def test_an_expert_without_a_token_is_named():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.spare = (
                nn.Parameter(torch.randn(3, 4, 4)),
                nn.Parameter(torch.ones(2)),
            )

        def forward(self, x, route):
            return (x[:, None] @ self.experts[route])[:, 0]

    report = check(Routed(), Routed(), torch.randn(3, 4), torch.tensor([0, 2, 0]))
    assert report.ok
    assert "No input reached spare, experts[1]." in report.untested[0]


@pytest.mark.slow
def test_calls_compare_decoding_with_a_full_pass():
    def whole(model, ids):
        return model(ids).logits

    def stepwise(model, ids, **options):
        first = model(ids[:, :-1], use_cache=True)
        last = model(ids[:, -1:], past_key_values=first.past_key_values, **options)
        return torch.cat([first.logits, last.logits], 1)

    def restarting(model, ids):
        return stepwise(model, ids, position_ids=torch.zeros_like(ids[:, -1:]))

    model = base_model(num_hidden_layers=1)
    assert (
        "KV cache" in check(model, model, TOKENS, calls=(whole, whole), explore=False).untested[1]
    )
    assert not check(model, model, TOKENS, calls=(whole, restarting)).ok
    with pytest.raises(ValueError, match="pass only calls"):
        check(model, model, TOKENS, calls=(whole, whole), torch_call=whole)


@pytest.mark.slow
def test_the_command_saves_the_counterexample_and_shows_what_is_untested(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    source = "import jax, jax.numpy as jnp, numpy as np, torch\nfrom torch import nn\n"
    source += inspect.getsource(Mixer) + inspect.getsource(mixer) + "a, b = Mixer(9), mixer()"
    (tmp_path / "mixers.py").write_text(source)
    np.savez("x.npz", TOKENS, ONES)
    command = ["compare", "mixers.py:a", "mixers.py:b", "--inputs", "x.npz"]
    assert main([*command, "--counterexample", "found.npz"]) == 1
    assert parity.load_inputs("found.npz")[0].shape == (1, 10)
    assert main([*command, "--no-explore", "--json", "r.json", "--html", "r.html"]) == 0
    (line,) = json.loads((tmp_path / "r.json").read_text())["checks"][0]["untested"]
    assert line in capsys.readouterr().out
    assert "Untested:" in (tmp_path / "r.html").read_text()


def test_padding_that_enters_a_mean_over_positions_is_found():
    def pooled(model, tokens, attention_mask):
        return (model(tokens) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, True)

    table, calls = (
        torch.nn.Embedding(9, 4),
        (pooled, lambda model, tokens, _: model(tokens).mean(1)),
    )
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6]])
    assert (
        parity.compare_modules(table, table, tokens, torch.ones_like(tokens), calls=calls).verdict
        == "differ"
    )
