"""A memory that answers in other words than the source's.

All stores read into the last hidden state. So one pass through the model gives every action's loss, and
a choice at one position changes no other.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl.hf._anatomy import Anatomy
from torch_impl.hf._hooks import Hooks
from torch_impl.hf._logits import is_linear, logit_settings, probe
from torch_impl.hf._meaning._head import Head
from torch_impl.hf._meaning._keys import WINDOW, Keys, Window, normalized
from torch_impl.hf._meaning._reading import Reading, Scores, actions_of
from torch_impl.hf._meaning._stores import STORES, Pairs, Store
from torch_impl.hf._passes import Call, Source
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._stores import GAIN, Arrays, Stores, Supervision
from torch_impl.memory import policy_logits
from torch_impl.memory._network import widen, without_autocast

_EARLY_LAYERS = 2
_POLICY_GAIN = 4 * GAIN  # its few weights must travel furthest
_ADVICE = 'use recall="phrase", without the adapter'


class MeaningStores(Stores):
    """Beside the stores it holds `key`, `rate` and `policy`, which they share."""

    def __init__(self, anatomy: Anatomy, settings: AttachSettings) -> None:
        super().__init__(anatomy, settings)
        width = anatomy.width
        if anatomy.embedding.weight.shape[1] != width:
            raise ValueError(f"the model's embeddings are narrower than its layers; {_ADVICE}")
        anatomy.layers()
        self._settings = settings
        self._names = [name for name in STORES if name in settings.stores]
        self.update({name: STORES[name](width, settings) for name in self._names})
        self["key"] = Keys(width, settings.dim)
        self["rate"] = _zeros(2 * width, 1)
        self["policy"] = _zeros(width + 2 * len(self._names) + 2, len(actions_of(self._names)))
        # At first it reads everything.
        self.get_parameter("policy.weight").data[-1, -1] = 1 / _POLICY_GAIN
        # A model on the meta device cannot be tried until it is used.
        self._logits = {} if anatomy.head.weight.is_meta else _logit_settings(anatomy)

    def write(self, source: Source, held: dict[str, Arrays]) -> dict[str, Arrays]:
        anatomy, rows = source.anatomy, None if held else source.drop_repeats()
        head, following, mask = self.head(anatomy), source.ids[:, 1:], source.mask[:, 1:]
        with Hooks() as hooks, torch.no_grad():
            early = _record_early_states(anatomy, hooks)
            hidden = source.hidden()[:, :-1]
            line = torch.cat([anatomy.embedding(source.ids), torch.cat(early, 1)], -1)[:, :-1]
            values = normalized(anatomy.head.weight[following])
        with without_autocast(line):
            window = Window(line, torch.ones_like(mask), mask.shape[1])
            seen = torch.cat([window.features[:, WINDOW - 1 :], values], -1)
            logits = seen @ self._matrix("rate", seen) * GAIN / values.shape[-1] ** 0.5
            pairs = Pairs(
                self["key"](window, reading=False),
                values,
                logits[..., 0].sigmoid() * mask,
                mask,
                lambda added: head.descent(hidden + added, following, mask),
            )
            written = {name: self._store(name).write(pairs, held.get(name)) for name in self._names}
        if rows is None:
            return written
        return {
            name: {key: x[rows] for key, x in arrays.items()} for name, arrays in written.items()
        }

    def connect(self, call: Call, held: dict[str, Arrays]) -> "Connection":
        connection = Connection(self.head(call.anatomy), self._settings)
        early = _record_early_states(call.anatomy, call.hooks)

        def add_reads(_: Any, output: Any) -> None:
            line = call.with_earlier_tokens(torch.cat([call.embeddings, early.pop()], -1), output)
            with without_autocast(line):
                connection.reading = self._read(call, held, line, output["last_hidden_state"])
                output["last_hidden_state"] = connection.reading.chosen(detached=call.has_labels)

        call.hooks.after(call.anatomy.decoder, add_reads)
        return connection

    def head(self, anatomy: Anatomy) -> Head:
        self._logits = self._logits or _logit_settings(anatomy)
        return Head(anatomy, self._logits)

    def _read(
        self,
        call: Call,
        held: dict[str, Arrays],
        line: Float[Tensor, "B past+T 2*D"],
        hidden: Float[Tensor, "B T D"],
    ) -> Reading:
        window = Window(line, call.mask, hidden.shape[1])
        queries = self["key"](window, reading=True)

        def read(name: str) -> Float[Tensor, "B T D"]:
            if name not in held:
                return torch.zeros_like(hidden, dtype=queries.dtype)
            arrays = {key: call.for_rows(x).to(queries.dtype) for key, x in held[name].items()}
            return self._store(name).read(queries, arrays)

        reads = torch.stack([read(name) for name in self._names], 2)
        # An answer that has just been given is not to be given again.
        is_said = window.spread(window.likeness(reads.detach().sum(2)))
        reads = window.spread(reads)
        question = torch.cat([_squashed(hidden), is_said[..., None]], -1)
        logits = policy_logits(
            question.detach(), _capped(reads.detach()), _POLICY_GAIN * self._matrix("policy", reads)
        )
        if 0 < len(held) < len(self._names):
            # The policy has never seen a memory that lacks a store, so all of it is read.
            logits = torch.arange(logits.shape[-1]).to(logits).expand_as(logits)
        each = zip(self._names, reads.unbind(2), strict=True)
        additions = torch.stack([self._store(name).gated(x) for name, x in each], 2)
        return Reading(self._names, hidden, additions, logits)

    def _store(self, name: str) -> Store:
        return self[name]  # type: ignore[return-value]

    def _matrix(self, name: str, like: Tensor) -> Tensor:
        return self.get_parameter(f"{name}.weight").T.to(like.dtype)


class Connection:
    """What the latest pass through the decoder has read. Calling it gives the losses."""

    reading: Reading

    def __init__(self, head: Head, settings: AttachSettings) -> None:
        self._head, self._settings = head, settings

    def score(self, labels: Tensor) -> Scores:
        with without_autocast(labels):
            return self.reading.score(self._head, labels)

    def __call__(self, given: Supervision) -> dict[str, Float[Tensor, "B"]]:
        """Every row gets the mean over all labels, which is what `joint_loss` would make of them."""
        with without_autocast(given.labels):
            means = self.score(given.labels).losses(self._head, self._settings)
        return {name: x.expand(len(given.labels)) for name, x in means.items()}


def _squashed(hidden: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    """A norm would let a few huge channels hide the rest. Together they weigh as a few features do."""
    hidden = widen(hidden)
    scale = hidden.abs().mean(-1, keepdim=True).clamp(min=1e-6)
    return (hidden / scale).tanh() * 16 / hidden.shape[-1]


def _capped(reads: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    """A linear policy cannot be trusted with a read that is stronger than any value."""
    return reads / reads.square().mean(-1, keepdim=True).sqrt().clamp(min=1)


def _zeros(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _record_early_states(anatomy: Anatomy, hooks: Hooks) -> list[Float[Tensor, "B T D"]]:
    """One for each pass through the decoder."""
    states: list[Tensor] = []

    def record(_: Any, output: Any) -> None:
        states.append((output[0] if isinstance(output, tuple) else output).detach())

    hooks.after(list(anatomy.layers())[:_EARLY_LAYERS][-1], record)
    return states


def _logit_settings(anatomy: Anatomy) -> dict[str, Any]:
    settings, found = logit_settings(anatomy, _ADVICE), probe(anatomy)
    if not (found and is_linear(anatomy.head, found)):
        raise ValueError(
            f"the model's head is a {type(anatomy.head).__name__}, more than a matrix and a bias. "
            "With peft, put it in modules_to_save, and not in target_modules"
        )
    return settings
