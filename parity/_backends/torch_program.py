"""Records a torch run as a `Program`.

A node is one state of a whole storage, so views and in-place writes need no special rules.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from parity._backends.torch_equivalents import in_float64
from parity._backends.torch_operators import Layout, Replay, intermediates, kind_of, whole_storage
from parity._backends.torch_tensors import storage_address, tensors_in
from parity._backends.torch_widening import Target, Widening, mutated_arguments
from parity._core.arrays import to_numpy
from parity._core.program import Frame, Kind, Node, Program, Source, UntraceableError
from parity._core.side import Mode
from parity._core.sources import HARNESS, extend_source

_VIEWS_KEPT = 4  # the last views before an operand are kept for their source lines
_ENTRIES = ("TorchSide._call", "gradients_of")


class Tracer(Widening):
    """Runs the code in `mode`, and adds each operator to `program`."""

    def __init__(
        self, mode: Mode, scope: Callable[[], Any], target: Target, *, has_backward: bool
    ) -> None:
        super().__init__(mode, target)
        self._has_backward = has_backward
        self.program, self.recorder = Program(), self
        self._launch = Source()
        self._scope = scope
        self._nodes: WeakKeyDictionary[Any, Node] = WeakKeyDictionary()
        self._views: WeakKeyDictionary[Any, dict[Layout, list[tuple[str, Source]]]]
        self._views = WeakKeyDictionary()
        self._hooked: set[Any] = set()  # autograd's nodes
        self._forward = Source()  # during the backward pass, where the running node was made

    @contextmanager
    def active(self, given: Iterable[Tensor]) -> Iterator[None]:
        # `intermediates` computes the intermediates of fused attention, but only for the forward pass.
        attention = sdpa_kernel(SDPBackend.MATH) if self._has_backward else nullcontext()
        with attention, super().active(given), _AutogradHooks(self):
            yield

    def add_input(self, tensor: Tensor) -> Node:
        """Add a node for an input, which must be the only user of its storage."""
        node = storage = self.program.node(tensor.shape)
        if not tensor.is_contiguous():
            memory = whole_storage(tensor).to("cpu", copy=True)
            place = partial(Layout.of(tensor).written, memory)
            (storage,) = self.program.add("view", "view", place, [node], [memory.shape], Source())
        self._nodes[tensor.untyped_storage()] = storage
        return node

    def read(self, tensor: Tensor) -> Node:
        """Add a node with the tensor's current values and shape."""
        node, layout = self._storage(tensor), Layout.of(tensor)
        add = self.program.add
        (node,) = add("view", "view", layout.read, [node], [layout.shape], Source())
        for name, source in self._views.get(tensor.untyped_storage(), {}).get(layout, ()):
            (node,) = add(name, "view", _identity, [node], [layout.shape], source)
        return node

    def follow_autograd(self, result: Tensor) -> None:
        """Hook the new autograd nodes behind `result`, so that each reports its forward source line."""
        pending, source = [result.grad_fn], None
        while pending:
            if (node := pending.pop()) is not None and node not in self._hooked:
                self._hooked.add(node)
                source = source or self._source()
                node.register_prehook(partial(self._enter, source))
                pending += [parent for parent, _ in node.next_functions]

    @contextmanager
    def recording_in(self, memory: Any) -> Iterator[None]:
        self._launch = self._source()
        for storage in memory.storages.values():
            storage.node = self._storage(storage.tensor)
        yield
        self._nodes.update({key: storage.node for key, storage in memory.storages.items()})
        self.program.partial_accesses += memory.partial_accesses()

    def add_in_kernel(
        self,
        name: str,
        kind: Kind,
        compute: Callable[..., Any],
        inputs: list[Node],
        shape: Iterable[int],
        stack: list[Frame],
    ) -> Node:
        """`stack` starts with the line of the launch."""
        source = self._launch._replace(stack=(*self._launch.stack[:-1], *stack), function="")
        return self.program.add(name, kind, lambda *x: [compute(*x)], inputs, [shape], source)[0]

    def record_detach(self, tensor: Tensor) -> None:
        node = self.read(tensor)
        self.program.add("detach", "cut", _identity, [node], [tensor.shape], self._source())

    def _enter(self, source: Source, _: Any) -> None:
        self._forward = source

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not hasattr(op, "overloadpacket"):  # a higher-order operator, such as flex_attention
            return self._record(op.__name__, "arithmetic", op, args, kwargs, [])
        name = op.overloadpacket.__name__
        if op.is_view or name == "_unsafe_view":
            result = op(*args, **kwargs)
            self._record_views(name, args[0], tensors_in([result]))
            return result
        if name == "set_" or name.startswith("resize_"):
            raise UntraceableError(f"it calls {name}, which changes a tensor's storage")
        written = mutated_arguments(op, args, kwargs)
        if name == "native_batch_norm" and args[5]:  # its schema does not say so
            written += tensors_in(args[3:5])
        if name.endswith("_") and name[:-1] in ("t", "transpose", "squeeze", "unsqueeze", "detach"):
            return op(*args, **kwargs)
        for function, arguments in intermediates(name, args, kwargs):
            self._record(name, "extra", function, arguments, {}, [])
        return self._record(name, kind_of(name), in_float64(op, args), args, kwargs, written)

    def _record(
        self, name: str, kind: Kind, op: Any, args: Any, kwargs: Any, written: list[Tensor]
    ) -> Any:
        replay = Replay(op, args, kwargs, written)
        operands, replay.operands = replay.operands, []
        inputs = [
            self._storage(x) if index in replay.written else self.read(x)
            for index, x in enumerate(operands)
        ]
        result = op(*args, **kwargs)
        results, old = tensors_in([result]), set(map(storage_address, operands))
        replay.kept = [
            i for i, x in enumerate(results) if x.numel() and storage_address(x) not in old
        ]
        changed = [operands[i] for i in replay.written] + [results[i] for i in replay.kept]
        if changed:
            shapes = [whole_storage(x).shape for x in changed]
            source = self._source()
            nodes = self.program.add(name, kind, replay, inputs, shapes, source, replay.literals)
            self._nodes.update(zip((x.untyped_storage() for x in changed), nodes, strict=True))
        return result

    def _storage(self, tensor: Tensor) -> Node:
        if tensor.numel() and not storage_address(tensor):
            raise UntraceableError(f"it uses a {type(tensor).__name__} without plain storage")
        storage = tensor.untyped_storage()
        if storage not in self._nodes:
            self._nodes[storage] = self.program.constant(to_numpy(whole_storage(tensor)))
        return self._nodes[storage]

    def _record_views(self, name: str, base: Tensor, results: list[Tensor]) -> None:
        if storage_address(base) and name != "detach":
            known = self._views.setdefault(base.untyped_storage(), {})
            chain = [*known.get(Layout.of(base), ()), (name, self._source())][-_VIEWS_KEPT:]
            known.update(dict.fromkeys({*map(Layout.of, results)} - {Layout.of(base)}, chain))

    def _source(self) -> Source:
        frames, frame = [], inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code.co_qualname in _ENTRIES and code.co_filename.startswith(HARNESS):
                break
            frames.append(Frame(code.co_filename, frame.f_lineno, code.co_qualname))
            frame = frame.f_back
        return extend_source(
            self._forward._replace(scope=self._forward.scope or self._scope()), frames[::-1]
        )


class _AutogradHooks(TorchFunctionMode):
    """Follows the autograd graph, which a dispatch mode cannot see because it runs below autograd."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = fn(*args, **kwargs or {})
        if not self._tracer.in_operator:
            if fn is Tensor.detach and args[0].requires_grad:
                self._tracer.record_detach(args[0])
            for tensor in tensors_in([result]):
                self._tracer.follow_autograd(tensor)
        return result


def _identity(array: Any) -> list[Any]:
    return [array]
