"""The Triton kernels without a GPU: in the interpreter, and compiled for an H100."""

import itertools
import math
import re
import sys

import pytest
import torch
from torch.testing import assert_close

import parity
from parity.twins.distill import call, with_constant_teacher
from parity.twins.distill.cases import CASES, SINGLE_OPTIONS, ordinary
from parity.twins.distill.reference import dense_bucket_loss
from tests.helpers import ranks
from torch_impl.devices import accelerator_paths
from torch_impl.distill import DIVERGENCES, TeacherTopK, _chunk, bucket_loss
from torch_impl.distill._buckets import Terms
from torch_impl.distill._targets import build_targets
from twinspec.distill import LossSettings, every_result

triton = pytest.importorskip("triton")

DIFFERENTIABLE = ("hidden", "head", "bias", "embed", "proj", "weights")


def as_float64(array):
    return torch.tensor(array.astype(float) if "float" in array.dtype.name else array)


def results(loss, case, **options):
    case = {name: as_float64(x) if hasattr(x, "shape") else x for name, x in case.items()}
    leaves = [
        case[name].requires_grad_() for name in DIFFERENTIABLE if torch.is_tensor(case.get(name))
    ]
    out = call(loss, case, **options)
    upstream = torch.arange(out[0].numel()).cos().to(out[0]).view_as(out[0])
    grads = (
        torch.autograd.grad(out[0], leaves, upstream, materialize_grads=True)
        if out[0].requires_grad
        else [x * 0 for x in leaves]
    )
    return *out, *grads


def match_the_reference(_):
    from torch_impl.distill import _kernels, _tile_kernels

    def with_triton(*args, **options):
        return every_result(bucket_loss(*args, **options, backend="triton"))

    _kernels.BLOCK, _tile_kernels.TILE = 8, 4  # several blocks in a row
    for divergence, (name, build) in itertools.product(
        DIVERGENCES, (CASES | SINGLE_OPTIONS).items()
    ):
        found = results(with_triton, build(), divergence=divergence)
        expected = results(dense_bucket_loss, build(), divergence=divergence)
        assert_close(
            found, expected, rtol=1e-9, atol=1e-11, msg=lambda text, name=name: f"{name}: {text}"
        )


def cast_in_place(_):
    from torch_impl.distill import _kernels, _tile_kernels, _triton_chunk

    _kernels.BLOCK, _tile_kernels.TILE = 16, 8
    teacher = TeacherTopK(
        torch.tensor([[3, -1], [40, 0], [7, 8]]),
        torch.full((3, 2), math.log(0.3)),
        torch.tensor([0.7, 0.4, 0.4]),
    )
    options = {"divergence": "kl", "z_weight": 0.01}
    settings = LossSettings(
        **options, softcap=None, fallback_weight=1, ce_weight=1, logit_scale=1, chunk_size=None
    )
    targets, _ = build_targets(
        teacher,
        torch.tensor([0, 40, 9]),
        torch.ones(3),
        vocabulary=41,
        dtype=torch.float32,
        settings=settings,
    )
    for grad_dtype, softcap in itertools.product(
        [torch.float32, torch.float16, torch.bfloat16], [None, 3.0]
    ):
        logits = (2 * torch.randn(3, 48))[:, :41]
        logits[2, 9] = 9  # a label that holds nearly all the mass
        operands = (
            targets,
            torch.ones(3),
            Terms(**options, label_smoothing=0.1),
            None,
            softcap,
            grad_dtype,
        )
        expected = _chunk.score_softmax_(logits.clone(), *operands)
        found = _triton_chunk.score_softmax_(logits, *operands)
        assert found[1].dtype == grad_dtype
        assert found[1].untyped_storage().data_ptr() == logits.data_ptr()
        assert_close(found[0], expected[0])
        assert_close(found[1].float(), expected[1], rtol=torch.finfo(grad_dtype).eps, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("check", [match_the_reference, cast_in_place])
def test_in_the_interpreter_the_kernels(check, monkeypatch):
    monkeypatch.setitem(ranks.LOOPBACK, "TRITON_INTERPRET", "1")
    ranks.run_on_ranks(check, 1, join=False)


@pytest.mark.slow
def test_in_the_interpreter_they_pass_the_twin_checks(monkeypatch):
    monkeypatch.setitem(ranks.LOOPBACK, "TRITON_INTERPRET", "1")
    ranks.run_together(
        [[sys.executable, "-m", "parity", "run", "distill", "--match", "tvd/triton"]]
    )


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [("fp32", "bf16"), ("fp32", "fp32"), ("fp64", "fp64")]
)
@pytest.mark.slow
def test_they_compile_for_sm_90_with_64_bit_offsets(dtype, grad_dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from torch_impl.distill import _kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = _kernels.score_rows
    kinds = dict.fromkeys(("stride", "out_stride"), "i32") | dict.fromkeys(
        ("ids", "labels"), "*i64"
    )
    kinds |= dict.fromkeys(("scale", "z_weight", "smoothing"), "fp64")
    kinds |= {"filled": "*i1", "out": f"*{grad_dtype}"}
    for divergence in DIVERGENCES:
        constants = {"VOCABULARY": 128256, "BLOCK": _kernels.BLOCK, "K": 20, "SLOTS": 32}
        constants |= {"CAPPED": True, "DIVERGENCE": divergence, "SUMMARISED": dtype == "fp32"}
        constants |= {"TILE": 128, "PADDED_TILES": 1024}
        signature = {
            name: "constexpr" if name in constants else kinds.get(name, f"*{dtype}")
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": _kernels.WARPS})
        assert built.asm["cubin"].startswith(b"\x7fELF")
        products = [line for line in built.asm["ttir"].splitlines() if "arith.muli" in line]
        # Only tiles' numbers may be multiplied in 32 bits, since those offsets stay within a row.
        products = [x for x in products if not re.search("muli %(tiles|every_tile|columns)", x)]
        assert products
        assert all(": i64" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"logit_scale": 0.7}, {"softcap": 3.0}], ids=str)
def test_the_fused_product_and_its_summaries_agree_with_torchs_operators(options, monkeypatch):
    """The harness interprets the kernels. No size here fills its last block."""
    from torch_impl.distill import _kernels, _tile_kernels

    for name, size in {"TILE": 16, "ROWS": 2, "DEPTH": 16}.items():
        monkeypatch.setattr(_tile_kernels, name, size)
    monkeypatch.setattr(_kernels, "BLOCK", 32)
    case = ordinary(batch=(3,), width=24, vocabulary=40, rank=8)
    case |= {name: case[name].astype("float16") for name in ("hidden", "head", "embed", "proj")}
    case |= {name: case[name].astype("float32") for name in ("logp", "tail_mass", "weights")}
    with accelerator_paths():
        report = parity.compare(
            lambda case: call(bucket_loss, case, backend="triton", **options).loss,
            lambda case: call(bucket_loss, case, backend="torch", **options).loss,
            with_constant_teacher(case),
            frameworks=("torch", "torch"),
            explore=False,
        )
    assert (report.verdict, report.judged_at) == ("agree", "float64"), str(report)
    assert "multiply" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("backend", "message"), [("triton", "move them to a GPU"), ("cuda", "choose from")]
)
def test_a_backend_that_cannot_run_is_named(backend, message):
    with pytest.raises(ValueError, match=message):
        bucket_loss(
            torch.ones(1, 2), torch.ones(3, 2), None, labels=torch.tensor([0]), backend=backend
        )
