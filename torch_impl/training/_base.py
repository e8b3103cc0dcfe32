"""The base of a model with a vision encoder, a projector and a language model."""

from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torch_impl._modes import evaluating
from torch_impl.optim import AUTO_RULES, GroupRules, SlabAdamW
from torch_impl.training._batches import Batch, complete_batch
from torch_impl.training._prefix import encode_images
from torch_impl.training._token_loss import next_token_targets, token_loss
from twinspec.distill import NO_LABEL
from twinspec.optim import BETAS, EPS, LR, WEIGHT_DECAY
from twinspec.training import (
    DATA_AXES,
    PARTS,
    Decoded,
    ParameterCounts,
    StepOutput,
    TrainingSettings,
)


class VisionLanguageModel(nn.Module):
    """Joins a vision encoder, a projector and a language model into one model to train.

    The frames of each row are encoded, projected, and given to the language model as a prefix of
    the text. A batch is a dictionary with "tokens" `[B, T]`, and optionally:

    - "attention_mask" `[B, T]`, which is 0 at padding, and "mask" `[B, T]`, the tokens to predict;
    - "images" `[B, C, H, W]` or `[B, frames, C, H, W]`, and "image_mask" `[B]` or `[B, frames]`.

    Args:
        vision_encoder: Maps frames `[N, C, H, W]` to features `[N, P, E]`.
        projector: Maps those to the language model's embeddings, `[N, P, D]`.
        language_model: Is called with `tokens, attention_mask, prefix, prefix_mask`, and returns
            the logits at the text's positions, or a `Decoded`. Without images, the prefix has
            the shape `[B, 0, D]`.
        frame_shape: `(C, H, W)`. A batch without images sends one blank frame through the first two
            parts, and gives them a gradient of 0.
        frozen: The parts not to train: any of "vision_encoder", "projector" and "language_model".
            They stay in evaluation mode.
        lr_scales: A multiplier of the learning rate for each part, by the same names. Only the
            optimizer from `configure_optimizer` applies it.
        z_weight: The weight of the z-loss in `token_loss`.
        aux_weight: The weight of the language model's auxiliary losses in `token_loss`.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from torch_impl.training import Learner, VisionLanguageModel
        >>> class Bigram(nn.Module):  # starts from uniform predictions over 4 tokens
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.table = nn.Parameter(torch.zeros(4, 4))
        ...     def forward(self, tokens, attention_mask, prefix, prefix_mask):
        ...         return self.table[tokens]
        >>> parts = nn.Flatten(2), nn.Identity(), Bigram()
        >>> model = VisionLanguageModel(*parts, frame_shape=(1, 2, 2))
        >>> batch = {"tokens": torch.tensor([[1, 0, 3]])}
        >>> model.decode(batch).logits.shape
        torch.Size([1, 3, 4])
        >>> round(model.training_step(batch).loss.item(), 4)  # log(4)
        1.3863
        >>> model.validation_step(batch).metrics["accuracy"].item()
        0.5
        >>> model.parameter_counts()
        ParameterCounts(total=16, frozen=0, trainable=16)

        A subclass may add losses and override the hooks:

        >>> class Verbose(VisionLanguageModel):
        ...     def on_train_start(self):
        ...         print("start")
        ...         super().on_train_start()
        ...     def extra_losses(self, batch, decoded, normalizer):
        ...         penalty = decoded.logits.sum() / normalizer
        ...         return super().extra_losses(batch, decoded, normalizer) | {"penalty": penalty}
        ...     def on_after_backward(self):
        ...         print("backward")
        ...         super().on_after_backward()
        ...     def on_before_zero_grad(self):
        ...         print("updated")
        ...         super().on_before_zero_grad()
        >>> model = Verbose(*parts, frame_shape=(1, 2, 2))
        >>> "penalty" in Learner(model, model.configure_optimizer()).step(batch).metrics
        start
        backward
        updated
        True

    References:
        Liu et al., [Visual Instruction Tuning](https://arxiv.org/abs/2304.08485), 2023
    """

    rules: ClassVar[GroupRules] = AUTO_RULES
    """How `configure_optimizer` groups the parameters by default."""
    mesh_axes: ClassVar[tuple[str, ...]] = DATA_AXES
    """The mesh axes that `parallelize` accepts for this model."""

    def __init__(
        self,
        vision_encoder: nn.Module,
        projector: nn.Module,
        language_model: nn.Module,
        *,
        frame_shape: tuple[int, int, int],
        frozen: Collection[str] = TrainingSettings.frozen,
        lr_scales: Mapping[str, float] | None = None,
        z_weight: float = TrainingSettings.z_weight,
        aux_weight: float = TrainingSettings.aux_weight,
    ) -> None:
        super().__init__()
        self.vision_encoder, self.projector = vision_encoder, projector
        self.language_model = language_model
        self.frame_shape = frame_shape
        self.training_settings = TrainingSettings(
            frozen=frozen, lr_scales=lr_scales or {}, z_weight=z_weight, aux_weight=aux_weight
        )
        for part in self.training_settings.frozen:
            self.get_submodule(part).requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep frozen parts in evaluation mode, so that their statistics are fixed."""
        super().train(mode)
        for part in self.training_settings.frozen:
            self.get_submodule(part).eval()
        return self

    def parameter_counts(self) -> ParameterCounts:
        """Count the parameters' elements.

        Returns:
            The total, frozen and trainable counts of the whole model, however it is sharded.
        """
        total = sum(param.numel() for param in self.parameters())
        trainable = sum(param.numel() for param in self.parameters() if param.requires_grad)
        return ParameterCounts(total, total - trainable, trainable)

    def configure_optimizer(
        self,
        lr: float = LR,
        *,
        weight_decay: float = WEIGHT_DECAY,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        rules: GroupRules | None = None,
        lr_scales: Mapping[str, float] | None = None,
        warmup: Mapping[str, int] | None = None,
        stats_every: int | None = None,
        freeze: Mapping[str, int | None] | None = None,
    ) -> SlabAdamW:
        """Build a slab AdamW that applies the parts' `lr_scales` and leaves out the frozen parts.

        Call it after `parallelize`.

        Args:
            lr: The base learning rate.
            weight_decay: The decoupled weight decay.
            betas: The decay rates of Adam's two moments.
            eps: Added to the square root of the second moment.
            rules: How to group the parameters. By default it is the class's `rules`.
            lr_scales: More multipliers of the learning rate, by role, slab, stack, group or dotted
                prefix of names. They multiply those of the parts.
            warmup: Steps of linear warm-up, by the same keys.
            stats_every: Collect statistics at every n-th step.
            freeze: By pattern, for how many steps to freeze parameters, or None for all steps.

        Returns:
            A `SlabAdamW` over the model's parameters.
        """
        for module in self.modules():
            if isinstance(module, FSDPModule):  # a forward pass may have left it unsharded
                module.reshard()
        present = [part for part in PARTS if list(self.get_submodule(part).parameters())]
        options = self.training_settings.optimizer_options(
            present, {"lr_scales": lr_scales, "warmup": warmup, "freeze": freeze}
        )
        rules = self.rules if rules is None else rules
        return SlabAdamW(
            self, lr, weight_decay, betas, eps, rules, stats_every=stats_every, **options
        )

    def training_step(self, batch: Batch, normalizer: float | None = None) -> StepOutput[Tensor]:
        """Compute the losses of one batch, in the model's current mode.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.
            normalizer: What summed losses are divided by, from `count_tokens`. By default it is the
                number of tokens that this batch predicts.

        Returns:
            The metrics, the loss to differentiate, and the named losses that it is the sum of.
        """
        output: StepOutput[Tensor] = self(batch, normalizer)
        return output

    @torch.no_grad()
    def validation_step(self, batch: Batch, normalizer: float | None = None) -> StepOutput[Tensor]:
        """Compute the losses and the accuracy of one batch, in evaluation mode and without a graph.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.
            normalizer: What summed losses are divided by, from `count_tokens`. By default it is the
                number of tokens that this batch predicts.

        Returns:
            What `training_step` returns, with the metric "accuracy" added.
        """
        with evaluating(self):
            output: StepOutput[Tensor] = self(batch, normalizer, accuracy=True)
        return output

    def forward(
        self, batch: Batch, normalizer: float | None = None, *, accuracy: bool = False
    ) -> StepOutput[Tensor]:
        """Compute the losses of one batch. `training_step` and `validation_step` call it.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.
            normalizer: What summed losses are divided by, from `count_tokens`. By default it is the
                number of tokens that this batch predicts.
            accuracy: Whether to add the metric "accuracy": the number of tokens that the argmax
                predicts, over the normalizer.

        Returns:
            The metrics, the loss to differentiate, and the named losses that it is the sum of.
        """
        batch = complete_batch(batch, next(self.parameters()).device)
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
        losses = {"tokens": out.loss}
        losses |= self.extra_losses(batch, decoded, divisor)
        loss = torch.stack(list(losses.values())).sum()
        metrics = {"loss": loss, **losses, "cross_entropy": out.cross_entropy, "z_loss": out.z_loss}
        metrics["aux_loss"] = out.aux_loss * out.weight_sum / divisor
        if accuracy:
            logits = decoded.logits
            gathered = logits.full_tensor() if isinstance(logits, DTensor) else logits
            correct = gathered.argmax(-1) == next_token_targets(tokens, mask)
            metrics["accuracy"] = correct.sum() / divisor
        return StepOutput({name: x.detach() for name, x in metrics.items()}, loss, losses)

    def decode(self, batch: Batch) -> Decoded[Tensor]:
        """Run the three parts, without any loss. Padding and the token -100 are read as token 0.

        It is for a model on one process, since DDP and FSDP2 hook into `forward` alone.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.

        Returns:
            The logits `[B, T, V]`, and whatever else the language model returned.
        """
        batch = complete_batch(batch, next(self.parameters()).device)
        tokens, attended = batch["tokens"], batch["attention_mask"]
        inputs = torch.where(attended & (tokens != NO_LABEL), tokens, 0)
        output = self.language_model(inputs, attended, *encode_images(self, batch))
        return output if isinstance(output, Decoded) else Decoded(output)

    def extra_losses(
        self, batch: Batch, decoded: Decoded[Tensor], normalizer: Float[Tensor, ""]
    ) -> dict[str, Float[Tensor, ""]]:
        """Compute the losses besides "tokens". A subclass overrides it; by default there are none.

        Args:
            batch: The batch, with its masks filled in as booleans.
            decoded: What `decode` returned for it.
            normalizer: What to divide each summed loss by, so that micro-batches add up.

        Returns:
            Scalar losses by name.
        """
        return {}

    def on_train_start(self) -> None:
        """A hook that a `Learner` calls before its first step, also in a resumed run."""

    def on_after_backward(self) -> None:
        """A hook that runs when `.grad` holds the whole step's gradient. It may clip or change it."""

    def on_before_zero_grad(self) -> None:
        """A hook that runs after the optimizer's step, before `.grad` is cleared."""

    def shard_units(self) -> Iterable[nn.Module]:
        """List the modules whose parameters FSDP2 all-gathers one at a time.

        Returns:
            The modules, inner ones first. By default they are the blocks of every `ModuleList`.

        Examples:
            >>> from torch_impl.models import SlabVLM
            >>> [type(unit).__name__ for unit in SlabVLM(10, slabs=2).shard_units()]
            ['Slab', 'Slab']
        """
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        blocks = [block for blocks in reversed(lists) for block in blocks if list(block.children())]
        # A list within a list is never called, so FSDP2 would never gather it.
        return [block for block in blocks if type(block).forward is not nn.Module.forward]

    def split_tensors(self, mesh: DeviceMesh) -> None:
        """Apply tensor parallelism. `parallelize` calls it if "tensor" is in `mesh_axes`.

        Args:
            mesh: The tensor axis alone, when its degree is above 1.

        Examples:
            >>> from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
            >>> from torch_impl.training import VisionLanguageModel
            >>> class ShardedHead(VisionLanguageModel):
            ...     mesh_axes = ("replicate", "shard", "tensor")
            ...     def split_tensors(self, mesh):
            ...         plan = {"head": ColwiseParallel(use_local_output=False)}
            ...         parallelize_module(self.language_model, mesh, plan)
        """
