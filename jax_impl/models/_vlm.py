"""The reference vision-language model, with its losses and its plan for tensor parallelism."""

from collections.abc import Collection, Mapping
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
from jax_impl.training import Decoded, TrainingSettings, VisionLanguageModel, next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.models import (
    COLUMN_PARALLEL,
    ROW_PARALLEL,
    VLM_RULES,
    VLMSettings,
    suggest_option_names,
    unknown_token,
)
from twinspec.training import AXES, DATA_AXES, TEACHER_KEYS


class SlabVLM(VisionLanguageModel):
    """A small vision-language model: a patch encoder, an MLP projector and a causal transformer.

    Each slab is a pre-norm transformer block with rotary attention and a SwiGLU MLP. The model's
    losses are "tokens", "memory" if it has one, and "distill" if the batch holds a teacher. It
    runs on the mesh axes "replicate", "shard" and "tensor".

    Args:
        vocabulary: The number of tokens.
        width: The language model's hidden size, a multiple of `2 * heads`.
        slabs: The number of transformer blocks.
        heads: The number of attention heads, and of the `NeuralMemory`'s heads.
        image_size: The side of a square frame, in pixels. It is a multiple of `patch`.
        channels: The number of channels of a frame.
        patch: The side of a square patch, each of which becomes one position of the prefix.
        vision_width: The size of the vision encoder's features.
        memory: Whether to add a `NeuralMemory` to the last slab, and a `PortMemory` that the frames
            are written to and the text reads from.
        memory_chunk: The `NeuralMemory`'s chunk size.
        rngs: The source of the initial weights.
        param_dtype: The dtype of the parameters.
        frozen: The parts not to train: any of "vision_encoder", "projector" and "language_model".
            They stay in evaluation mode.
        lr_scales: A multiplier of the learning rate for each part, by the same names. Only the
            optimizer from `configure_optimizer` applies it.
        z_weight: The weight of the z-loss in `token_loss`.
        aux_weight: The weight of the language model's auxiliary losses in `token_loss`.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> from jax_impl.models import SlabVLM
        >>> def make():
        ...     return SlabVLM(vocabulary=10, width=16, frozen=["vision_encoder"], rngs=nnx.Rngs(0))
        >>> batch = {"tokens": np.array([[1, 2, 3]]), "images": np.ones((1, 1, 8, 8), "f4")}
        >>> nnx.eval_shape(lambda: make().decode(batch).logits).shape  # traced, and not run
        (1, 3, 10)
        >>> nnx.eval_shape(make).parameter_counts().frozen
        1408

    References:
        Su et al., [RoFormer: Enhanced Transformer with Rotary Position
        Embedding](https://arxiv.org/abs/2104.09864), 2021

        Shazeer, [GLU Variants Improve Transformer](https://arxiv.org/abs/2002.05202), 2020
    """

    rules = VLM_RULES
    mesh_axes = ("replicate", "shard", "tensor")

    @suggest_option_names
    def __init__(
        self,
        vocabulary: int,
        *,
        rngs: nnx.Rngs,
        param_dtype: Any = jnp.float32,
        width: int = VLMSettings.width,
        slabs: int = VLMSettings.slabs,
        heads: int = VLMSettings.heads,
        image_size: int = VLMSettings.image_size,
        channels: int = VLMSettings.channels,
        patch: int = VLMSettings.patch,
        vision_width: int = VLMSettings.vision_width,
        memory: bool = VLMSettings.memory,
        memory_chunk: int = VLMSettings.memory_chunk,
        frozen: Collection[str] = TrainingSettings.frozen,
        lr_scales: Mapping[str, float] | None = None,
        z_weight: float = TrainingSettings.z_weight,
        aux_weight: float = TrainingSettings.aux_weight,
    ) -> None:
        settings = VLMSettings(
            vocabulary=vocabulary,
            width=width,
            slabs=slabs,
            heads=heads,
            image_size=image_size,
            channels=channels,
            patch=patch,
            vision_width=vision_width,
            memory=memory,
            memory_chunk=memory_chunk,
        )
        layers = Layers(rngs, param_dtype)
        super().__init__(
            PatchEncoder(settings, layers),
            Projector(settings, layers),
            SlabDecoder(settings, layers),
            frame_shape=settings.frame_shape,
            frozen=frozen,
            lr_scales=lr_scales,
            z_weight=z_weight,
            aux_weight=aux_weight,
        )
        self.settings = settings

    def extra_losses(
        self, batch: Mapping[str, Any], decoded: Decoded[Array], normalizer: Float[Array, ""]
    ) -> dict[str, Float[Array, ""]]:
        """Compute the memory's loss and the distillation loss, where they apply.

        "memory" counts each example's loss once for every token that it predicts. "distill" is
        `bucket_loss` against the batch's teacher.

        Args:
            batch: The batch, with its masks filled in. A teacher is given as "teacher_ids",
                "teacher_logp", "teacher_tail_mass" and optionally "teacher_present".
            decoded: What `decode` returned for it.
            normalizer: What each summed loss is divided by.

        Returns:
            Scalar losses by name.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_impl.models import SlabVLM
            >>> from jax_impl.training import Decoded
            >>> model = nnx.eval_shape(lambda: SlabVLM(10, rngs=nnx.Rngs(0)))
            >>> batch = {"tokens": jnp.array([[1, 2, 3]]), "mask": jnp.array([[0, 1, 1]])}
            >>> decoded = Decoded(jnp.zeros((1, 3, 10)), memory_loss=jnp.array([3.0]))
            >>> model.extra_losses(batch, decoded, jnp.array(4.0))["memory"].item()  # 3 * 2 / 4
            1.5
        """
        labels = next_token_targets(batch["tokens"], batch["mask"])
        predicted = labels != NO_LABEL
        losses = {}
        if decoded.memory_loss is not None:
            losses["memory"] = (
                jnp.where(predicted, decoded.memory_loss[:, None], 0).sum() / normalizer
            )
        if "teacher_ids" in batch and decoded.hidden is not None:
            losses["distill"] = bucket_loss(
                decoded.hidden,
                self.language_model.head.kernel[...].T,
                TeacherTopK[Any](*map(batch.get, TEACHER_KEYS)),
                labels=labels,
                mask=predicted,
                normalizer=normalizer,
                **_mesh_axes(decoded.hidden),
            ).loss
        return losses

    def split_tensors(self, degree: int) -> dict[str, int]:
        """Plan to shard the attention heads, the MLPs' inner width and the head's vocabulary.

        Args:
            degree: The size of the tensor axis, which must divide `heads`.

        Returns:
            By a kernel's dotted name, the axis of it to shard.

        Examples:
            >>> from flax import nnx
            >>> from jax_impl.models import SlabVLM
            >>> plan = nnx.eval_shape(lambda: SlabVLM(10, rngs=nnx.Rngs(0))).split_tensors(2)
            >>> [plan[f"language_model.slabs.0.mlp.{name}.kernel"] for name in ("up", "down")]
            [1, 0]

        References:
            Shoeybi et al., [Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
            Parallelism](https://arxiv.org/abs/1909.08053), 2019
        """
        self.settings.check_tensor_degree(degree)
        axes = dict.fromkeys(COLUMN_PARALLEL, 1) | dict.fromkeys(ROW_PARALLEL, 0)
        plan = {
            f"slabs.{n}.{name}": axis
            for n in range(self.settings.slabs)
            for name, axis in axes.items()
        }
        return {
            f"language_model.{name}.kernel": axis for name, axis in (plan | {"head": 1}).items()
        }


class SlabDecoder(nnx.Module):
    """The language model. With a memory, the prefix is written to it and the text reads from it."""

    def __init__(self, settings: VLMSettings, layers: Layers) -> None:
        self.embedding = layers.embedding(settings.vocabulary, settings.width)
        self.slabs = nnx.List(
            [Slab(settings, settings.remembers(n), layers) for n in range(settings.slabs)]
        )
        self.ports = (
            PortMemory(settings.ports, settings.port_dim, **layers._asdict())
            if settings.memory
            else None
        )
        self.norm = layers.norm(settings.width)
        self.head = layers.linear(settings.width, settings.vocabulary)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        attention_mask: Bool[Array, "B T"],
        prefix: Float[Array, "B N D"],
        prefix_mask: Bool[Array, "B N"],
    ) -> Decoded[Array]:
        vocabulary = self.embedding.num_embeddings
        valid = (tokens >= 0) & (tokens < vocabulary)
        if not isinstance(valid, jax.core.Tracer) and not valid.all():
            raise unknown_token(int(tokens[~valid][0]), vocabulary)
        embedded = jnp.where(valid[..., None], self.embedding(tokens), jnp.nan)
        x = jnp.concatenate([prefix, embedded], axis=1)
        mask = jnp.concatenate([prefix_mask, attention_mask], axis=1)
        for slab in self.slabs:
            x = slab(x, mask)
        x, memory_loss = x[:, prefix.shape[1] :], None
        if self.ports is not None:
            written = self.ports({"vision": prefix}, {"vision": prefix_mask})
            x = x + self.ports.read("language", x, written.state)
            memory_loss = written.per_example
        hidden = self.norm(x)
        return Decoded(self.head(hidden), hidden, memory_loss=memory_loss)


def _mesh_axes(hidden: Array) -> dict[str, Any]:
    """The bucket loss's sharding arguments, if the mesh is one from `Parallelism`."""
    mesh = jax.typeof(hidden).sharding.mesh
    is_supported = mesh.axis_names == AXES and not mesh.manual_axes
    return {"batch_axes": DATA_AXES, "vocabulary_axes": "tensor"} if is_supported else {}
