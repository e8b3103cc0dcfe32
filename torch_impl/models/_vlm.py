"""The reference vision-language model, with its losses and its plan for tensor parallelism."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_impl.distill import TeacherTopK, bucket_loss
from torch_impl.memory import PortMemory
from torch_impl.models._slab import Slab
from torch_impl.models._vision import PatchEncoder, Projector
from torch_impl.training import Decoded, TrainingSettings, VisionLanguageModel, next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.models import (
    COLUMN_PARALLEL,
    NORM_EPSILON,
    ROW_PARALLEL,
    VLM_RULES,
    VLMSettings,
    suggest_option_names,
    unknown_token,
)
from twinspec.training import TEACHER_KEYS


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
        frozen: The parts not to train: any of "vision_encoder", "projector" and "language_model".
            They stay in evaluation mode.
        lr_scales: A multiplier of the learning rate for each part, by the same names. Only the
            optimizer from `configure_optimizer` applies it.
        z_weight: The weight of the z-loss in `token_loss`.
        aux_weight: The weight of the language model's auxiliary losses in `token_loss`.

    Examples:
        >>> import torch
        >>> from torch_impl.models import SlabVLM
        >>> model = SlabVLM(vocabulary=10, width=16, memory=True, frozen=["vision_encoder"])
        >>> batch = {"tokens": torch.tensor([[1, 2, 3]]), "images": torch.ones(1, 1, 8, 8)}
        >>> list(model.training_step(batch).losses)
        ['tokens', 'memory']
        >>> model.parameter_counts().frozen
        1408

    References:
        Su et al., [RoFormer: Enhanced Transformer with Rotary Position
        Embedding](https://arxiv.org/abs/2104.09864), 2021

        Shazeer, [GLU Variants Improve Transformer](https://arxiv.org/abs/2002.05202), 2020
    """

    rules = VLM_RULES
    mesh_axes = ("replicate", "shard", "tensor")
    language_model: "SlabDecoder"

    @suggest_option_names
    def __init__(
        self,
        vocabulary: int,
        *,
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
        super().__init__(
            PatchEncoder(settings),
            Projector(settings),
            SlabDecoder(settings),
            frame_shape=settings.frame_shape,
            frozen=frozen,
            lr_scales=lr_scales,
            z_weight=z_weight,
            aux_weight=aux_weight,
        )
        self.settings = settings

    def extra_losses(
        self, batch: Mapping[str, Any], decoded: Decoded[Tensor], normalizer: Float[Tensor, ""]
    ) -> dict[str, Float[Tensor, ""]]:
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
            >>> import torch
            >>> from torch_impl.models import SlabVLM
            >>> from torch_impl.training import Decoded
            >>> model = SlabVLM(10)
            >>> batch = {"tokens": torch.tensor([[1, 2, 3]]), "mask": torch.tensor([[0, 1, 1]])}
            >>> decoded = Decoded(torch.zeros(1, 3, 10), memory_loss=torch.tensor([3.0]))
            >>> model.extra_losses(batch, decoded, torch.tensor(4.0))["memory"].item()  # 3 * 2 / 4
            1.5
        """
        labels = next_token_targets(batch["tokens"], batch["mask"])
        predicted = labels != NO_LABEL
        losses = {}
        if decoded.memory_loss is not None:
            losses["memory"] = (decoded.memory_loss * predicted.sum(1)).sum() / normalizer
        if "teacher_ids" in batch and decoded.hidden is not None:
            losses["distill"] = bucket_loss(
                decoded.hidden,
                self.language_model.head.weight,
                TeacherTopK[Any](*map(batch.get, TEACHER_KEYS)),
                labels=labels,
                mask=predicted,
                normalizer=normalizer,
            ).loss
        return losses

    def split_tensors(self, mesh: DeviceMesh) -> None:
        """Shard the attention heads, the MLPs' inner width and the head's vocabulary.

        Args:
            mesh: The tensor axis alone, which must divide `heads`.

        Examples:
            `parallelize` calls it, as here under `torchrun` with two ranks:

            >>> from torch_impl.models import SlabVLM
            >>> from torch_impl.training import Parallelism, parallelize
            >>> model = parallelize(SlabVLM(10), Parallelism(tensor=2).build_mesh())  # doctest: +SKIP

        References:
            Shoeybi et al., [Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
            Parallelism](https://arxiv.org/abs/1909.08053), 2019
        """
        self.settings.check_tensor_degree(mesh.size())
        plan: dict[str, Any] = {f"slabs.*.{name}": ColwiseParallel() for name in COLUMN_PARALLEL}
        plan |= {f"slabs.*.{name}": RowwiseParallel() for name in ROW_PARALLEL}
        parallelize_module(
            self.language_model, mesh, plan | {"head": ColwiseParallel(use_local_output=False)}
        )


class SlabDecoder(nn.Module):
    """The language model. With a memory, the prefix is written to it and the text reads from it."""

    def __init__(self, settings: VLMSettings) -> None:
        super().__init__()
        self.embedding = nn.Embedding(settings.vocabulary, settings.width)
        self.slabs = nn.ModuleList(
            Slab(settings, settings.remembers(n)) for n in range(settings.slabs)
        )
        self.ports = PortMemory(settings.ports, settings.port_dim) if settings.memory else None
        self.norm = nn.RMSNorm(settings.width, NORM_EPSILON)
        self.head = nn.Linear(settings.width, settings.vocabulary, bias=False)

    def forward(
        self,
        tokens: Int[Tensor, "B T"],
        attention_mask: Bool[Tensor, "B T"],
        prefix: Float[Tensor, "B N D"],
        prefix_mask: Bool[Tensor, "B N"],
    ) -> Decoded[Tensor]:
        vocabulary = self.embedding.num_embeddings
        if not torch.compiler.is_compiling():
            invalid = tokens[(tokens < 0) | (tokens >= vocabulary)]
            if len(invalid):
                raise unknown_token(int(invalid[0]), vocabulary)
        x = torch.cat([prefix, self.embedding(tokens)], 1)
        mask = torch.cat([prefix_mask, attention_mask], 1)
        for slab in self.slabs:
            x = slab(x, mask)
        x, memory_loss = x[:, prefix.shape[1] :], None
        if self.ports is not None:
            written = self.ports({"vision": prefix}, {"vision": prefix_mask})
            x = x + self.ports.read("language", x, written.state)
            memory_loss = written.per_example
        hidden = self.norm(x)
        return Decoded(self.head(hidden), hidden, memory_loss=memory_loss)
