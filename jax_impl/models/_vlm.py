"""The reference vision-language model, with its losses and its plan for tensor parallelism."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jax_impl.distill import TeacherTopK, bucket_loss
from jax_impl.memory import PortMemory
from jax_impl.models._layers import Layers
from jax_impl.models._slab import Slab
from jax_impl.models._vision import PatchEncoder, Projector
from jax_impl.training import Decoded, VisionLanguageModel, next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.models import BY_INPUT, BY_OUTPUT, VLM_RULES, VLMSettings, unknown_token
from twinspec.training import AXES, DATA_AXES, TEACHER_KEYS


class SlabVLM(VisionLanguageModel):
    """A patch encoder, a projector and a rotary transformer.

    It takes the fields of `VLMSettings` and `TrainingSettings`. Beside "tokens", its losses are "memory"
    if it has one, and "distill" if the batch holds a teacher.

    Example:
        >>> model = SlabVLM(vocabulary=10, width=16, frozen=["vision_encoder"], rngs=nnx.Rngs(0))
        >>> model.parameter_counts().frozen
        1408
    """

    rules = VLM_RULES
    mesh_axes = ("replicate", "shard", "tensor")

    def __init__(
        self, vocabulary: int, *, rngs: nnx.Rngs, param_dtype: Any = jnp.float32, **options: Any
    ) -> None:
        settings, training = VLMSettings.taken_from(vocabulary, options)
        make = Layers(rngs, param_dtype)
        parts = PatchEncoder(settings, make), Projector(settings, make), SlabDecoder(settings, make)
        super().__init__(*parts, frame_shape=settings.frame_shape, **training)
        self.settings = settings

    def extra_losses(
        self, batch: Mapping[str, Any], decoded: Decoded[Array], normalizer: Float[Array, ""]
    ) -> dict[str, Float[Array, ""]]:
        labels = next_token_targets(batch["tokens"], batch["mask"])
        losses = {}
        scored = labels != NO_LABEL
        if decoded.memory_loss is not None:
            losses["memory"] = jnp.where(scored, decoded.memory_loss[:, None], 0).sum() / normalizer
        if "teacher_ids" in batch and decoded.hidden is not None:
            losses["distill"] = bucket_loss(
                decoded.hidden,
                self.language_model.head.kernel[...].T,
                TeacherTopK[Any](*map(batch.get, TEACHER_KEYS)),
                labels=labels,
                mask=scored,
                normalizer=normalizer,
                **_mesh_axes(decoded.hidden),
            ).loss
        return losses

    def split_tensors(self, degree: int) -> dict[str, int]:
        """Heads, the MLPs' inner width and the vocabulary are divided (Shoeybi et al., 2019)."""
        self.settings.check_tensor_degree(degree)
        axes = dict.fromkeys(BY_OUTPUT, 1) | dict.fromkeys(BY_INPUT, 0)
        plan = {
            f"slabs.{n}.{name}": axis
            for n in range(self.settings.slabs)
            for name, axis in axes.items()
        }
        return {
            f"language_model.{name}.kernel": axis for name, axis in (plan | {"head": 1}).items()
        }


def _mesh_axes(hidden: Array) -> dict[str, Any]:
    """For the bucket loss, on a mesh of `Parallelism`'s."""
    mesh = jax.typeof(hidden).sharding.mesh
    is_ours = mesh.axis_names == AXES and not mesh.manual_axes
    return {"batch_axes": DATA_AXES, "vocabulary_axes": "tensor"} if is_ours else {}


class SlabDecoder(nnx.Module):
    """With a memory, the prefix is written to it, and each of the text's last states adds its read."""

    def __init__(self, settings: VLMSettings, make: Layers) -> None:
        self.embedding = make.embedding(settings.vocabulary, settings.width)
        self.slabs = nnx.List(
            [Slab(settings, settings.remembers(n), make) for n in range(settings.slabs)]
        )
        self.ports = (
            PortMemory(settings.ports, settings.port_dim, **make._asdict())
            if settings.memory
            else None
        )
        self.norm = make.norm(settings.width)
        self.head = make.linear(settings.width, settings.vocabulary)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        attention_mask: Bool[Array, "B T"],
        prefix: Float[Array, "B N D"],
        prefix_mask: Bool[Array, "B N"],
    ) -> Decoded[Array]:
        vocabulary = self.embedding.num_embeddings
        known = (tokens >= 0) & (tokens < vocabulary)
        if not isinstance(known, jax.core.Tracer) and not known.all():
            raise unknown_token(int(tokens[~known][0]), vocabulary)
        x = jnp.concatenate(
            [prefix, jnp.where(known[..., None], self.embedding(tokens), jnp.nan)], axis=1
        )
        present = jnp.concatenate([prefix_mask, attention_mask], axis=1)
        for slab in self.slabs:
            x = slab(x, present)
        x, memory_loss = x[:, prefix.shape[1] :], None
        if self.ports is not None:
            written = self.ports({"vision": prefix}, {"vision": prefix_mask})
            x = x + self.ports.read("language", x, written.state)
            memory_loss = written.per_example
        hidden = self.norm(x)
        return Decoded(self.head(hidden), hidden, memory_loss=memory_loss)
