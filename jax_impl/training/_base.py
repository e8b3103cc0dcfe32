"""The base of a model with a vision encoder, a projector and a language model."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float

from jax_impl._masks import nan_if_bad
from jax_impl.optim import AUTO_RULES, GroupRules, SlabTransformation, slab_adamw
from jax_impl.training._batches import Batch, completed
from jax_impl.training._token_loss import next_token_targets, token_loss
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


class VisionLanguageModel(nnx.Module):
    """Frames become a prefix of the text. The arguments are those of the torch side's class.

    A `Learner` traces the last two hooks under `jit`.
    """

    rules: ClassVar[GroupRules] = AUTO_RULES
    mesh_axes: ClassVar[tuple[str, ...]] = DATA_AXES

    def __init__(
        self,
        vision_encoder: Any,
        projector: Any,
        language_model: Any,
        *,
        frame_shape: tuple[int, int, int],
        **options: Any,
    ) -> None:
        self.vision_encoder, self.projector = vision_encoder, projector
        self.language_model = language_model
        self.frame_shape = frame_shape
        self.training_settings = TrainingSettings(**options)
        self._hold_frozen_parts()

    def train(self, **attributes: Any) -> Any:
        """A frozen part stays in evaluation mode, so that its running statistics stand still too."""
        result = super().train(**attributes)  # type: ignore[no-untyped-call]
        self._hold_frozen_parts()
        return result

    def trainable(self, path: tuple[Any, ...], variable: Any) -> bool:
        """An nnx filter, as in `nnx.DiffState(0, model.trainable)`."""
        return isinstance(variable, nnx.Param) and path[0] not in self.training_settings.frozen

    def parameter_counts(self) -> ParameterCounts:
        total, trainable = (
            optax.tree.size(nnx.state(self, kind)) for kind in (nnx.Param, self.trainable)
        )
        return ParameterCounts(total, total - trainable, trainable)

    def configure_optimizer(
        self, lr: float | optax.Schedule = LR, **options: Any
    ) -> SlabTransformation:
        """For `nnx.state(model, nnx.Param)`, with the parts' rates. Frozen parts are in no group."""
        params = nnx.state(self, nnx.Param)
        present = [part for part in PARTS if part in params]
        return slab_adamw(
            params,
            lr,
            **self.training_settings.optimizer_options(present, {"rules": self.rules} | options),
        )

    def training_step(self, batch: Batch, normalizer: ArrayLike | None = None) -> StepOutput[Array]:
        """The metrics and the loss. `normalizer` is `count_tokens`'s."""
        return self(batch, normalizer)

    def validation_step(
        self, batch: Batch, normalizer: ArrayLike | None = None
    ) -> StepOutput[Array]:
        """The same in evaluation mode, with the metric `accuracy`: of the likeliest token."""
        copy: Any = nnx.clone(self)
        copy.eval()
        output: StepOutput[Array] = copy(batch, normalizer, accuracy=True)
        return output

    def __call__(
        self, batch: Batch, normalizer: ArrayLike | None = None, *, accuracy: bool = False
    ) -> StepOutput[Array]:
        masks = [batch.get(name) for name in ("attention_mask", "mask", "image_mask")]
        batch = completed(batch)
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
        losses = {"tokens": nan_if_bad(out.loss, *masks)} | self.extra_losses(
            batch, decoded, divisor
        )
        loss = jnp.stack(list(losses.values())).sum()
        metrics = {"loss": loss, **losses, "cross_entropy": out.cross_entropy, "z_loss": out.z_loss}
        metrics["aux_loss"] = out.aux_loss * out.weight_sum / divisor
        if accuracy:
            hits = decoded.logits.argmax(axis=-1) == next_token_targets(tokens, mask)
            metrics["accuracy"] = hits.sum(dtype=divisor.dtype) / divisor
        return StepOutput(jax.lax.stop_gradient(metrics), loss, losses)

    def decode(self, batch: Batch) -> Decoded[Array]:
        """Run the three parts. Padding and the token -100 are read as token 0."""
        batch = completed(batch)
        tokens = batch["tokens"]
        attended = jnp.asarray(batch["attention_mask"])
        inputs = jnp.where(attended & (tokens != NO_LABEL), tokens, 0)
        found = self.language_model(inputs, attended, *self._prefix(batch))
        return found if isinstance(found, Decoded) else Decoded(found)

    def extra_losses(
        self, batch: Batch, decoded: Decoded[Array], normalizer: Float[Array, ""]
    ) -> dict[str, Float[Array, ""]]:
        """For subclasses: the losses beside "tokens", each a sum over `normalizer`."""
        return {}

    def on_train_start(self) -> None:
        """A `Learner` calls it before its first step, also after resuming."""

    def on_after_backward(self, grads: Any) -> Any:
        """Takes the whole step's gradients, and returns those to use."""
        return grads

    def on_before_zero_grad(self, grads: Any) -> None:
        """Called after the update, with the gradients that it used. It may set the model's variables."""

    def split_tensors(self, degree: int) -> Mapping[str, int]:
        """For subclasses with "tensor" in `mesh_axes`: by dotted name, the axis that it divides."""
        return {}

    def _hold_frozen_parts(self) -> None:
        for part in (getattr(self, name) for name in self.training_settings.frozen):
            if isinstance(part, nnx.Module):
                part.eval()

    def _prefix(self, batch: Batch) -> tuple[Float[Array, "B N D"], Bool[Array, "B N"]]:
        dtype = jax.tree.leaves(nnx.state(self, nnx.Param))[0].dtype
        rows = len(batch["tokens"])
        if "images" not in batch or not batch["image_mask"].size:
            blank = self.projector(self.vision_encoder(jnp.zeros((1, *self.frame_shape), dtype)))
            return jnp.zeros((rows, 0, blank.shape[-1]), blank.dtype), jnp.zeros((rows, 0), bool)
        shown = batch["image_mask"]
        frames = jnp.where(shown[..., None, None, None], batch["images"], 0).astype(dtype)
        patches = self.projector(self.vision_encoder(jax.lax.collapse(frames, 0, 2)))
        return patches.reshape(rows, -1, patches.shape[-1]), jnp.repeat(
            shown, patches.shape[1], axis=1
        )
