"""Checks of the memories' shapes and dtypes. They read no values, so they also raise under `jit`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from twinspec import checks
from twinspec.checks import check_integer, check_number
from twinspec.memory._records import MemoryState
from twinspec.memory._settings import LayerSettings, Port
from twinspec.optim import suggestion

check_array = partial(checks.check_array, empty=True)  # a piece of a sequence may have no token


def check_weights(weights: Any, name: str = "weights") -> None:
    """Checks that the layers' shapes chain into one network."""
    if hasattr(weights, "shape") or not len(weights):
        raise TypeError(f"{name} must be a list with one [B, d_in, d_out] array for each layer")
    shape: tuple[Any, ...] = ("B", "d_in", "d_out")
    for index, layer in enumerate(weights):
        check_array(f"{name}[{index}]", layer, "floating", shape)
        shape = layer.shape[0], layer.shape[2], "d_out"


def check_state(state: Any) -> None:
    """Checks that a `MemoryState`'s arrays match each other."""
    if not isinstance(state, MemoryState):
        raise TypeError(
            f"state is a {type(state).__name__}; pass a MemoryState, such as init_state returns"
        )
    check_weights(state.weights, "state.weights")
    expected = [list(layer.shape) for layer in state.weights]
    for field in "momentum", "chunk_start":
        if (found := [list(layer.shape) for layer in getattr(state, field)]) != expected:
            raise ValueError(f"state.{field} has the shapes {found}, but state.weights {expected}")
    for field in "position", "chunk_size", "segment_id":
        check_array(f"state.{field}", getattr(state, field), "integer", (expected[0][0],))
    check_array("state.recent", state.recent, "floating", (expected[0][0], "tokens", "channels"))


def check_read(q: Any, state: Any) -> None:
    """Checks the arguments of `memory_read`."""
    check_state(state)
    rows, width, _ = state.weights[0].shape
    check_array("q", q, "floating", (rows, "T", width), " to match the state")


def check_scan(
    q: Any, k: Any, v: Any, state: Any, gates: Mapping[str, Any], mask: Any, chunk_size: int
) -> None:
    """Checks the tokens, gates and mask of `memory_scan`."""
    check_integer("chunk_size", chunk_size, 1)
    check_read(q, state)
    check_array("k", k, "floating", tuple(q.shape), " to match q")
    check_array(
        "v", v, "floating", (*q.shape[:2], state.weights[-1].shape[2]), " to match the state"
    )
    for name, gate in gates.items():
        if gate is None:
            raise TypeError(f"{name} is None; pass a [B, T] array or a number")
        if getattr(gate, "shape", None) != () and not isinstance(gate, int | float):
            check_array(name, gate, "any", tuple(q.shape[:2]))
    check_array("mask", mask, "any", tuple(q.shape[:2]))


def check_segments(q: Any, state: Any, segment_ids: Any, position_ids: Any, initial: Any) -> None:
    """Checks the arguments of `memory_scan` for packed sequences."""
    check_array("segment_ids", segment_ids, "integer", tuple(q.shape[:2]))
    check_array("position_ids", position_ids, "integer", tuple(q.shape[:2]))
    if segment_ids is not None and position_ids is not None:
        raise ValueError("segment_ids and position_ids are both given; pass one")
    if initial is None:
        return
    check_weights(initial, "initial")
    found, expected = ([list(x.shape) for x in layers] for layers in (initial, state.weights))
    if found != expected:
        raise ValueError(f"initial has the shapes {found}, but state.weights {expected}")


def no_initial_error() -> ValueError:
    """The error for a new document that has no weights to start from."""
    return ValueError(
        "segment_ids start a new document, but the state has been written to; "
        "pass initial, the weights that each document starts from"
    )


def lower_id_error() -> ValueError:
    """The error for ids that seem to start again in each call."""
    return ValueError(
        "a row's first segment id is lower than the last one of the previous call, so it is unclear "
        "whether a document begins; let the ids go on from call to call, or pass position_ids"
    )


def positions_as_ids_error() -> ValueError:
    """The error for ids that would make nearly every token a document."""
    return ValueError(
        "segment_ids rise by 1 at most tokens, as positions do; pass them as position_ids"
    )


def chunk_size_error(began: int, asked: int) -> ValueError:
    """The error for a state that is in the middle of a chunk of another size."""
    return ValueError(
        f"chunk_size is {asked}, but the state is in the middle of a chunk of {began}; "
        f"continue with chunk_size={began}"
    )


def check_layer(
    settings: LayerSettings, x: Any, state: Any, mask: Any, segment_ids: Any = None
) -> None:
    """Checks the arguments of a call to a `NeuralMemory`."""
    check_array("x", x, "floating", ("B", "T", settings.dim))
    check_array("mask", mask, "any", tuple(x.shape[:2]))
    check_array("segment_ids", segment_ids, "integer", tuple(x.shape[:2]))
    if state is None:
        return
    check_state(state)
    rows = len(x) * settings.heads
    expected = [(rows, *shape) for shape, _ in settings.layers()]
    expected.append((rows, settings.conv_size - 1, 3 * settings.head_dim))
    found = [
        None if array is None else tuple(array.shape) for array in (*state.weights, state.recent)
    ]
    if found != expected:
        raise ValueError(
            f"state is from another layer or batch size: its weights and recent inputs have the "
            f"shapes {found}, not {expected}"
        )


def check_features(ports: Mapping[str, Port], features: Any, observed: Any, pairs: int) -> int:
    """Checks the arguments of `write_read_loss`, and returns the batch size."""
    check_integer("pairs", pairs, 1)
    if not (isinstance(features, Mapping) and isinstance(observed, Mapping) and features):
        raise TypeError(
            f"features and observed must be dictionaries by port, with some of {list(ports)}"
        )
    rows: Any = "B"
    for name, array in features.items():
        check_port(ports, name, array, rows)
        if observed.get(name) is None:
            raise ValueError(
                f"observed lacks {name!r}; pass a [B, N] mask for each port in features"
            )
        check_array(f"observed[{name!r}]", observed[name], "any", tuple(array.shape[:2]))
        rows = len(array)
    return int(rows)


def check_port(ports: Mapping[str, Port], name: str, features: Any, rows: Any) -> None:
    """Checks one port's name and features."""
    if name not in ports:
        raise ValueError(
            f"{name!r} is none of the ports {list(ports)}{suggestion(name, list(ports))}"
        )
    check_array(f"features[{name!r}]", features, "floating", (rows, "N", ports[name].width))


def check_prompt(keys: Any, values: Any, observed: Any) -> None:
    """Checks the arguments of `SlotReader.write`."""
    check_array("keys", keys, "floating", ("B", "heads", "T", "Dk"))
    check_array("values", values, "floating", (*keys.shape[:3], "Dv"))
    check_array("observed", observed, "any", (len(keys), keys.shape[2]))


def check_queries(queries: Any, keys: Any, heads: int, answers: Any = None) -> None:
    """Checks a `SlotReader`'s queries against its keys."""
    check_array("queries", queries, "floating", (len(keys), heads, "Q", keys.shape[3]))
    check_array("answers", answers, "any", (len(keys), queries.shape[2]))
    if heads % keys.shape[1]:
        raise ValueError(
            f"keys have {keys.shape[1]} heads, which does not divide the queries' {heads}"
        )


def check_source_losses(losses: Any, rows: int) -> None:
    """Checks what an `EpisodicAdapter`'s `loss_fn` returned."""
    check_array("what loss_fn returns", losses, "floating", (rows,), ", one loss for each example")


def check_fast_weights(fast: Any, expected: Mapping[str, Any]) -> None:
    """Checks that an earlier write has the layers and shapes of `expected`."""
    found, wanted = (
        {name: [list(x.shape) for x in layer] for name, layer in layers.items()}
        for layers in (fast, expected)
    )
    if found != wanted:
        raise ValueError(f"fast has the shapes {found}; expected {wanted}")


def check_policy(question: Any, reads: Any, weights: Any) -> None:
    """Checks the arguments of `policy_logits`."""
    batch = tuple(getattr(question, "shape", ()))[:-1]
    check_array("question", question, "floating", (*batch, "Q"))
    check_array("reads", reads, "floating", (*batch, "stores", "D"), " to match question")
    rows = question.shape[-1] + 2 * reads.shape[-2] + 1
    reason = ": a row for each channel of question, two for each store, and a bias"
    check_array("weights", weights, "floating", (rows, "actions"), reason)


def check_policy_loss(logits: Any, nll: Any, mask: Any, temperature: float) -> None:
    """Checks the arguments of `policy_loss`."""
    batch = tuple(getattr(logits, "shape", ()))[:-1]
    check_array("logits", logits, "floating", (*batch, "actions"))
    check_integer("the number of actions", logits.shape[-1], 1)
    check_array("nll", nll, "floating", tuple(logits.shape), " to match logits")
    check_array("mask", mask, "any", batch)
    check_number("temperature", temperature, zero=False)


def bad_count(count: float) -> ValueError:
    """The error for a `num_items_in_batch` that cannot be divided by."""
    return ValueError(
        f"num_items_in_batch is {count:g}; it must be finite and above 0, or 0 if there is no token"
    )


def check_joint(supervised: Any, memory: Any, tokens: Any, weight: float) -> None:
    """Checks the arguments of `joint_loss`."""
    check_array("supervised", supervised, "floating", ())
    check_array("memory", memory, "floating", ("B",), ", one loss for each example")
    check_array("tokens", tokens, "any", tuple(memory.shape))
    check_number("weight", weight)
