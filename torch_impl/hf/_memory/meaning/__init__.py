"""The stores of `recall="meaning"`, which answer questions that are worded unlike the source.

All stores add their reads to the last hidden state. One forward pass therefore gives the loss of
every action, and the action at one position affects no other position.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from torch_impl.hf._hooks import Hooks
from torch_impl.hf._layout import ModelLayout
from torch_impl.hf._logits import is_linear, logit_settings, probe
from torch_impl.hf._memory.meaning._head import Head
from torch_impl.hf._memory.meaning._keys import WINDOW, Keys, Window, normalized
from torch_impl.hf._memory.meaning._reading import Reading, Scores, read_actions
from torch_impl.hf._memory.meaning._stores import STORES, KeyValuePairs, Store
from torch_impl.hf._memory.passes import DecoderCall, SourceBatch
from torch_impl.hf._memory.settings import AttachSettings
from torch_impl.hf._memory.stores import GAIN, Arrays, Stores, Supervision
from torch_impl.memory import policy_logits
from torch_impl.memory._network import widen, without_autocast

_EARLY_LAYERS = 2
_POLICY_GAIN = 4 * GAIN  # the policy's few weights must move furthest in training
_ERROR_HINT = 'use recall="phrase", without the adapter'


class MeaningStores(Stores):
    """The stores, and the modules that they share: `key`, `rate` (of each write) and `policy`."""

    def __init__(self, layout: ModelLayout, settings: AttachSettings) -> None:
        super().__init__(layout, settings)
        hidden_size = layout.hidden_size
        if layout.embedding.weight.shape[1] != hidden_size:
            raise ValueError(
                f"the model's embeddings are smaller than its hidden size; {_ERROR_HINT}"
            )
        layout.layers()
        self._settings = settings
        self._names = [name for name in STORES if name in settings.stores]
        self.update({name: STORES[name](hidden_size, settings) for name in self._names})
        self["key"] = Keys(hidden_size, settings.dim)
        self["rate"] = _zero_linear(2 * hidden_size, 1)
        self["policy"] = _zero_linear(
            hidden_size + 2 * len(self._names) + 2, len(read_actions(self._names))
        )
        # The initial bias makes the policy read all stores.
        self.get_parameter("policy.weight").data[-1, -1] = 1 / _POLICY_GAIN
        # A model on the meta device cannot be probed until it is used.
        self._logit_settings = {} if layout.head.weight.is_meta else _logit_settings(layout)

    def write(self, source: SourceBatch, stored: dict[str, Arrays]) -> dict[str, Arrays]:
        layout, rows = source.layout, None if stored else source.deduplicate()
        head, next_ids, mask = self.head(layout), source.ids[:, 1:], source.mask[:, 1:]
        with Hooks() as hooks, torch.no_grad():
            early = _record_early_states(layout, hooks)
            hidden = source.hidden()[:, :-1]
            sequence = torch.cat([layout.embed(source.ids), torch.cat(early, 1)], -1)[:, :-1]
            values = normalized(layout.head_rows(next_ids))
        with without_autocast(sequence):
            window = Window(sequence, torch.ones_like(mask), mask.shape[1])
            inputs = torch.cat([window.features[:, WINDOW - 1 :], values], -1)
            logits = inputs @ self._matrix("rate", inputs) * GAIN / values.shape[-1] ** 0.5
            pairs = KeyValuePairs(
                self["key"](window, reading=False),
                values,
                logits[..., 0].sigmoid() * mask,
                mask,
                lambda added: head.negative_gradient(hidden + added, next_ids, mask),
            )
            written = {
                name: self._store(name).write(pairs, stored.get(name)) for name in self._names
            }
        if rows is None:
            return written
        return {
            name: {key: x[rows] for key, x in arrays.items()} for name, arrays in written.items()
        }

    def connect(self, call: DecoderCall, stored: dict[str, Arrays]) -> "Connection":
        connection = Connection(self.head(call.layout), self._settings)
        early = _record_early_states(call.layout, call.hooks)

        def add_reads(_: Any, output: Any) -> None:
            sequence = call.with_cached_tokens(
                torch.cat([call.embeddings, early.pop()], -1), output
            )
            with without_autocast(sequence):
                hidden = output["last_hidden_state"]
                connection.reading = self._read(call, stored, sequence, hidden.to(sequence.device))
                chosen = connection.reading.chosen(detached=call.has_labels)
                output["last_hidden_state"] = chosen.to(hidden.device)

        call.hooks.after(call.layout.decoder, add_reads)
        return connection

    def head(self, layout: ModelLayout) -> Head:
        self._logit_settings = self._logit_settings or _logit_settings(layout)
        return Head(layout, self._logit_settings)

    def _read(
        self,
        call: DecoderCall,
        stored: dict[str, Arrays],
        sequence: Float[Tensor, "B past+T 2*D"],
        hidden: Float[Tensor, "B T D"],
    ) -> Reading:
        window = Window(sequence, call.mask, hidden.shape[1])
        queries = self["key"](window, reading=True)

        def read(name: str) -> Float[Tensor, "B T D"]:
            if name not in stored:
                return torch.zeros_like(hidden, dtype=queries.dtype)
            arrays = {
                key: call.expand_to_rows(x).to(queries.dtype) for key, x in stored[name].items()
            }
            return self._store(name).read(queries, arrays)

        reads = torch.stack([read(name) for name in self._names], 2)
        # Shows the policy whether the read repeats a recent token, so that it can stop after an answer.
        repetition = window.to_sequence_order(window.max_similarity(reads.detach().sum(2)))
        reads = window.to_sequence_order(reads)
        question = torch.cat([_squash(hidden), repetition[..., None]], -1)
        logits = policy_logits(
            question.detach(),
            _clip_rms(reads.detach()),
            _POLICY_GAIN * self._matrix("policy", reads),
        )
        actions = torch.arange(logits.shape[-1], device=logits.device)
        preferences = logits.detach() - self._settings.read_margin * (actions > 0)
        if 0 < len(stored) < len(self._names):
            # The policy has never seen a memory that lacks a store, so all of it is read.
            logits = preferences = actions.to(logits).expand_as(logits)
        named_reads = zip(self._names, reads.unbind(2), strict=True)
        additions = torch.stack([self._store(name).gated(x) for name, x in named_reads], 2)
        return Reading(self._names, hidden, additions, logits, preferences)

    def _store(self, name: str) -> Store:
        return self[name]  # type: ignore[return-value]

    def _matrix(self, name: str, like: Tensor) -> Tensor:
        return self.get_parameter(f"{name}.weight").T.to(like.dtype)


class Connection:
    """Holds the reads of the latest decoder pass. Calling it returns the auxiliary losses."""

    reading: Reading

    def __init__(self, head: Head, settings: AttachSettings) -> None:
        self._head, self._settings = head, settings

    def score(self, labels: Tensor) -> Scores:
        with without_autocast(labels):
            return self.reading.score(self._head, labels)

    def __call__(self, supervision: Supervision) -> dict[str, Float[Tensor, "B"]]:
        """Gives every row the mean over all labels, which `joint_loss` leaves unchanged."""
        with without_autocast(supervision.labels):
            means = self.score(supervision.labels).losses(self._head, self._settings)
        return {name: x.expand(len(supervision.labels)) for name, x in means.items()}


def _squash(hidden: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    """Bounds the policy's input with tanh, since a norm would let a few outlier channels dominate.

    It is scaled down so that all channels together weigh about as much as a few other features.
    """
    hidden = widen(hidden)
    scale = hidden.abs().mean(-1, keepdim=True).clamp(min=1e-6)
    return (hidden / scale).tanh() * 16 / hidden.shape[-1]


def _clip_rms(reads: Float[Tensor, "*n D"]) -> Float[Tensor, "*n D"]:
    """Clips the RMS to 1, that of a stored value, so that the linear policy need not extrapolate."""
    return reads / reads.square().mean(-1, keepdim=True).sqrt().clamp(min=1)


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _record_early_states(layout: ModelLayout, hooks: Hooks) -> list[Float[Tensor, "B T D"]]:
    """Returns a list to which each decoder pass appends the output of an early layer."""
    states: list[Tensor] = []

    def record(_: Any, output: Any) -> None:
        states.append(
            (output[0] if isinstance(output, tuple) else output).detach().to(layout.device)
        )

    hooks.after(list(layout.layers())[:_EARLY_LAYERS][-1], record)
    return states


def _logit_settings(layout: ModelLayout) -> dict[str, Any]:
    settings, trace = logit_settings(layout, _ERROR_HINT), probe(layout)
    if not (trace and is_linear(layout.head, trace)):
        raise ValueError(
            f"the model's head is a {type(layout.head).__name__}, more than a matrix and a bias. "
            "With peft, put it in modules_to_save, and not in target_modules"
        )
    return settings
