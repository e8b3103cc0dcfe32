"""The base of a model with a vision encoder, a projector and a language model."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from jax_impl._masks import nan_if_bad
from jax_impl.optim import AUTO_RULES, GroupRules, SlabTransformation, slab_adamw
from jax_impl.training._batches import Batch, complete_batch
from jax_impl.training._prefix import encode_images
from jax_impl.training._token_loss import next_token_targets, token_loss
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


class VisionLanguageModel(nnx.Module):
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
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_impl.training import Learner, VisionLanguageModel
        >>> class Bigram(nnx.Module):  # starts from uniform predictions over 4 tokens
        ...     def __init__(self):
        ...         self.table = nnx.Param(jnp.zeros((4, 4)))
        ...     def __call__(self, tokens, attention_mask, prefix, prefix_mask):
        ...         return self.table[tokens]
        >>> parts = nnx.identity, nnx.identity, Bigram()
        >>> model = VisionLanguageModel(*parts, frame_shape=(1, 2, 2))
        >>> batch = {"tokens": jnp.array([[1, 0, 3]])}
        >>> model.decode(batch).logits.shape
        (1, 3, 4)
        >>> round(nnx.jit(lambda model: model.training_step(batch))(model).loss.item(), 4)  # log(4)
        1.3863
        >>> nnx.jit(lambda model: model.validation_step(batch))(model).metrics["accuracy"].item()
        0.5
        >>> model.parameter_counts()
        ParameterCounts(total=16, frozen=0, trainable=16)
        >>> list(nnx.state(model, model.trainable))
        ['language_model']

        A subclass may add losses and override the hooks. The last three below run only while
        the step is traced:

        >>> class Verbose(VisionLanguageModel):
        ...     def on_train_start(self):
        ...         print("start")
        ...         super().on_train_start()
        ...     def extra_losses(self, batch, decoded, normalizer):
        ...         penalty = decoded.logits.sum() / normalizer
        ...         return super().extra_losses(batch, decoded, normalizer) | {"penalty": penalty}
        ...     def on_after_backward(self, grads):
        ...         print("backward")
        ...         return super().on_after_backward(grads)
        ...     def on_before_zero_grad(self, grads):
        ...         print("updated")
        ...         super().on_before_zero_grad(grads)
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
        vision_encoder: Any,
        projector: Any,
        language_model: Any,
        *,
        frame_shape: tuple[int, int, int],
        frozen: Collection[str] = TrainingSettings.frozen,
        lr_scales: Mapping[str, float] | None = None,
        z_weight: float = TrainingSettings.z_weight,
        aux_weight: float = TrainingSettings.aux_weight,
    ) -> None:
        self.vision_encoder, self.projector = vision_encoder, projector
        self.language_model = language_model
        self.frame_shape = frame_shape
        self.training_settings = TrainingSettings(
            frozen=frozen, lr_scales=lr_scales or {}, z_weight=z_weight, aux_weight=aux_weight
        )
        self._eval_frozen_parts()

    def train(self, **attributes: Any) -> Any:
        """Call `nnx.Module.train` with `attributes`, but keep frozen parts in evaluation mode."""
        result = super().train(**attributes)  # type: ignore[no-untyped-call]
        self._eval_frozen_parts()
        return result

    def trainable(self, path: tuple[Any, ...], variable: Any) -> bool:
        """Tell whether a variable is trained. It is a filter, as in `nnx.DiffState(0, model.trainable)`.

        Args:
            path: The variable's key path in the model.
            variable: The variable.

        Returns:
            Whether it is an `nnx.Param` outside the frozen parts.
        """
        return isinstance(variable, nnx.Param) and path[0] not in self.training_settings.frozen

    def parameter_counts(self) -> ParameterCounts:
        """Count the parameters' elements.

        Returns:
            The total, frozen and trainable counts of the whole model, however it is sharded.
        """
        total, trainable = (
            sum(math.prod(np.shape(x)) for x in jax.tree.leaves(nnx.state(self, kind)))
            for kind in (nnx.Param, self.trainable)
        )
        return ParameterCounts(total, total - trainable, trainable)

    def configure_optimizer(
        self,
        lr: float | optax.Schedule = LR,
        *,
        weight_decay: float | optax.Schedule = WEIGHT_DECAY,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        rules: GroupRules | None = None,
        lr_scales: Mapping[str, float] | None = None,
        warmup: Mapping[str, int] | None = None,
        freeze: Mapping[str, int | None] | None = None,
    ) -> SlabTransformation:
        """Build a slab AdamW that applies the parts' `lr_scales` and leaves out the frozen parts.

        Args:
            lr: The base learning rate, or a schedule.
            weight_decay: The decoupled weight decay, or a schedule.
            betas: The decay rates of Adam's two moments.
            eps: Added to the square root of the second moment.
            rules: How to group the parameters. By default it is the class's `rules`.
            lr_scales: More multipliers of the learning rate, by role, slab, stack, group or dotted
                prefix of names. They multiply those of the parts.
            warmup: Steps of linear warm-up, by the same keys.
            freeze: By pattern, for how many steps to freeze parameters, or None for all steps.

        Returns:
            A `slab_adamw` transformation for `nnx.state(model, nnx.Param)`.
        """
        params = nnx.state(self, nnx.Param)
        present = [part for part in PARTS if part in params]
        options = self.training_settings.optimizer_options(
            present, {"lr_scales": lr_scales, "warmup": warmup, "freeze": freeze}
        )
        rules = self.rules if rules is None else rules
        return slab_adamw(params, lr, weight_decay, betas, eps, rules, **options)

    def training_step(self, batch: Batch, normalizer: ArrayLike | None = None) -> StepOutput[Array]:
        """Compute the losses of one batch, in the model's current mode.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.
            normalizer: What summed losses are divided by, from `count_tokens`. By default it is the
                number of tokens that this batch predicts.

        Returns:
            The metrics, the loss to differentiate, and the named losses that it is the sum of.
        """
        return self(batch, normalizer)

    def validation_step(
        self, batch: Batch, normalizer: ArrayLike | None = None
    ) -> StepOutput[Array]:
        """Compute the losses and the accuracy of one batch, on a copy in evaluation mode.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.
            normalizer: What summed losses are divided by, from `count_tokens`. By default it is the
                number of tokens that this batch predicts.

        Returns:
            What `training_step` returns, with the metric "accuracy" added.
        """
        copy: Any = nnx.clone(self)
        copy.eval()
        output: StepOutput[Array] = copy(batch, normalizer, accuracy=True)
        return output

    def __call__(
        self, batch: Batch, normalizer: ArrayLike | None = None, *, accuracy: bool = False
    ) -> StepOutput[Array]:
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
        masks = [batch.get(name) for name in ("attention_mask", "mask", "image_mask")]
        batch = complete_batch(batch)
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
        divisor = out.weight_sum if normalizer is None else jnp.asarray(normalizer, out.loss.dtype)
        divisor = jnp.where(divisor > 0, divisor, 1)
        losses = {"tokens": nan_if_bad(out.loss, *masks)}
        losses |= self.extra_losses(batch, decoded, divisor)
        loss = jnp.stack(list(losses.values())).sum()
        metrics = {"loss": loss, **losses, "cross_entropy": out.cross_entropy, "z_loss": out.z_loss}
        metrics["aux_loss"] = out.aux_loss * out.weight_sum / divisor
        if accuracy:
            correct = decoded.logits.argmax(axis=-1) == next_token_targets(tokens, mask)
            metrics["accuracy"] = correct.sum(dtype=divisor.dtype) / divisor
        return StepOutput(jax.lax.stop_gradient(metrics), loss, losses)

    def decode(self, batch: Batch) -> Decoded[Array]:
        """Run the three parts, without any loss. Padding and the token -100 are read as token 0.

        Args:
            batch: A dictionary with "tokens" `[B, T]`, and any of the optional keys.

        Returns:
            The logits `[B, T, V]`, and whatever else the language model returned.
        """
        batch = complete_batch(batch)
        tokens, attended = batch["tokens"], jnp.asarray(batch["attention_mask"])
        inputs = jnp.where(attended & (tokens != NO_LABEL), tokens, 0)
        output = self.language_model(inputs, attended, *encode_images(self, batch))
        return output if isinstance(output, Decoded) else Decoded(output)

    def extra_losses(
        self, batch: Batch, decoded: Decoded[Array], normalizer: Float[Array, ""]
    ) -> dict[str, Float[Array, ""]]:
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

    def on_after_backward(self, grads: Any) -> Any:
        """A hook that may clip or change the whole step's gradients. It is traced under `jit`.

        Args:
            grads: A pytree like `nnx.state(model, nnx.Param)`.

        Returns:
            The gradients for the optimizer.
        """
        return grads

    def on_before_zero_grad(self, grads: Any) -> None:
        """A hook that runs after the update, under `jit`. It may set the model's variables.

        Args:
            grads: The gradients that the update used.
        """

    def split_tensors(self, degree: int) -> Mapping[str, int]:
        """Plan tensor parallelism. `parallelize` calls it if "tensor" is in `mesh_axes`.

        Args:
            degree: The size of the tensor axis, when it is above 1.

        Returns:
            By a parameter's dotted name, the axis of it to shard. By default it is empty.

        Examples:
            >>> from jax_impl.training import VisionLanguageModel
            >>> class ShardedHead(VisionLanguageModel):
            ...     mesh_axes = ("replicate", "shard", "tensor")
            ...     def split_tensors(self, degree):
            ...         return {"language_model.head.kernel": 1}
        """
        return {}

    def _eval_frozen_parts(self) -> None:
        for part in (getattr(self, name) for name in self.training_settings.frozen):
            if isinstance(part, nnx.Module):
                part.eval()
