"""The base of a model with a vision encoder, a projector and a language model."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torch_impl._modes import evaluating
from torch_impl.optim import AUTO_RULES, GroupRules, SlabAdamW
from torch_impl.training._batches import Batch, completed
from torch_impl.training._token_loss import next_token_targets, token_loss
from twinspec.distill import NO_LABEL
from twinspec.optim import LR
from twinspec.training import (
    DATA_AXES,
    PARTS,
    Decoded,
    ParameterCounts,
    StepOutput,
    TrainingSettings,
)


class VisionLanguageModel(nn.Module):
    """Frames become a prefix of the text. The other arguments are those of `TrainingSettings`.

    Args:
        vision_encoder: From frames `[N, C, H, W]` to features `[N, P, E]`.
        projector: From those to the language model's embeddings, `[N, P, D]`.
        language_model: Called with `tokens, attention_mask, prefix, prefix_mask`. It returns the
            logits at the text's positions, or `Decoded`.
        frame_shape: `(C, H, W)`. A batch without images sends one blank frame through the first two
            parts, so that every rank does the same work, and gives them a gradient of 0.
    """

    rules: ClassVar[GroupRules] = AUTO_RULES
    mesh_axes: ClassVar[tuple[str, ...]] = DATA_AXES

    def __init__(
        self,
        vision_encoder: nn.Module,
        projector: nn.Module,
        language_model: nn.Module,
        *,
        frame_shape: tuple[int, int, int],
        **options: Any,
    ) -> None:
        super().__init__()
        self.vision_encoder, self.projector = vision_encoder, projector
        self.language_model = language_model
        self.frame_shape = frame_shape
        self.training_settings = TrainingSettings(**options)
        for part in self.training_settings.frozen:
            self.get_submodule(part).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """A frozen part stays in evaluation mode, so that its running statistics stand still too."""
        super().train(mode)
        for part in self.training_settings.frozen:
            self.get_submodule(part).eval()
        return self

    def parameter_counts(self) -> ParameterCounts:
        total = sum(param.numel() for param in self.parameters())
        trainable = sum(param.numel() for param in self.parameters() if param.requires_grad)
        return ParameterCounts(total, total - trainable, trainable)

    def configure_optimizer(self, lr: float = LR, **options: Any) -> SlabAdamW:
        """With the parts' rates, and without the frozen ones. Call it after `parallelize`."""
        for module in self.modules():
            if isinstance(module, FSDPModule):  # after a forward pass, it may show gathered copies
                module.reshard()
        present = [part for part in PARTS if list(self.get_submodule(part).parameters())]
        options = self.training_settings.optimizer_options(present, {"rules": self.rules} | options)
        return SlabAdamW(self, lr, **options)

    def training_step(self, batch: Batch, normalizer: float | None = None) -> StepOutput[Tensor]:
        """The metrics and the loss. `normalizer` is `count_tokens`'s."""
        output: StepOutput[Tensor] = self(batch, normalizer)
        return output

    @torch.no_grad()
    def validation_step(self, batch: Batch, normalizer: float | None = None) -> StepOutput[Tensor]:
        """The same in evaluation mode, with the metric `accuracy`: of the likeliest token."""
        with evaluating(self):
            output: StepOutput[Tensor] = self(batch, normalizer, accuracy=True)
        return output

    def forward(
        self, batch: Batch, normalizer: float | None = None, *, accuracy: bool = False
    ) -> StepOutput[Tensor]:
        batch = completed(batch, next(self.parameters()).device)
        decoded, settings = self.decode(batch), self.training_settings
        tokens, mask = batch["tokens"], batch["mask"]
        out = token_loss(
            decoded.logits,
            tokens,
            mask,
            settings.z_weight,
            decoded.aux_losses,
            settings.aux_weight,
            normalizer,
        )
        divisor = out.weight_sum if normalizer is None else out.weight_sum.new_tensor(normalizer)
        divisor = torch.where(divisor > 0, divisor, 1)
        losses = {"tokens": out.loss} | self.extra_losses(batch, decoded, divisor)
        loss = torch.stack(list(losses.values())).sum()
        metrics = {"loss": loss, **losses, "cross_entropy": out.cross_entropy, "z_loss": out.z_loss}
        metrics["aux_loss"] = out.aux_loss * out.weight_sum / divisor
        if accuracy:
            logits = decoded.logits
            whole = logits.full_tensor() if isinstance(logits, DTensor) else logits
            hits = whole.argmax(-1) == next_token_targets(tokens, mask)
            metrics["accuracy"] = hits.sum() / divisor
        return StepOutput({name: x.detach() for name, x in metrics.items()}, loss, losses)

    def decode(self, batch: Batch) -> Decoded[Tensor]:
        """Run the three parts, on one process. Padding and the token -100 are read as token 0."""
        batch = completed(batch, next(self.parameters()).device)
        tokens, attended = batch["tokens"], batch["attention_mask"]
        inputs = torch.where(attended & (tokens != NO_LABEL), tokens, 0)
        found = self.language_model(inputs, attended, *self._prefix(batch))
        return found if isinstance(found, Decoded) else Decoded(found)

    def extra_losses(
        self, batch: Batch, decoded: Decoded[Tensor], normalizer: Float[Tensor, ""]
    ) -> dict[str, Float[Tensor, ""]]:
        """For subclasses: the losses beside "tokens", each a sum over `normalizer`."""
        return {}

    def on_train_start(self) -> None:
        """A `Learner` calls it before its first step, also after resuming."""

    def on_after_backward(self) -> None:
        """Called when `.grad` holds the whole step's gradient, which it may change."""

    def on_before_zero_grad(self) -> None:
        """Called after the optimizer's step, while `.grad` is still there."""

    def shard_units(self) -> Iterable[nn.Module]:
        """What FSDP2 gathers one at a time, inner ones first. By default the blocks of `ModuleList`s."""
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        blocks = [block for blocks in reversed(lists) for block in blocks if list(block.children())]
        # A list within a list is never called, so FSDP2 would never gather it.
        return [block for block in blocks if type(block).forward is not nn.Module.forward]

    def split_tensors(self, mesh: DeviceMesh) -> None:
        """For subclasses with "tensor" in `mesh_axes`: apply tensor parallelism over that one axis."""

    def _prefix(self, batch: Batch) -> tuple[Float[Tensor, "B N D"], Bool[Tensor, "B N"]]:
        like, attended = next(self.parameters()), batch["attention_mask"]
        if "images" not in batch or not batch["image_mask"].any():
            blank = torch.zeros(1, *self.frame_shape, dtype=like.dtype, device=like.device)
            with evaluating(self):  # running statistics must not see it
                nothing = self.projector(self.vision_encoder(blank))[:, :0]
            return nothing.expand(len(attended), -1, -1), attended[:, :0]
        shown = batch["image_mask"]
        patches = self.projector(self.vision_encoder(batch["images"][shown].to(like.dtype)))
        placed = patches.new_zeros(*shown.shape, *patches.shape[1:]).index_put((shown,), patches)
        return placed.flatten(1, 2), shown.repeat_interleave(patches.shape[1], 1)
