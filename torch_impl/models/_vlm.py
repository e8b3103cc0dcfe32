"""The reference vision-language model, with its losses and its plan for tensor parallelism."""

from collections.abc import Mapping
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
from torch_impl.training import Decoded, VisionLanguageModel, next_token_targets
from twinspec.distill import NO_LABEL
from twinspec.models import (
    BY_INPUT,
    BY_OUTPUT,
    NORM_EPSILON,
    VLM_RULES,
    VLMSettings,
    unknown_token,
)
from twinspec.training import TEACHER_KEYS


class SlabVLM(VisionLanguageModel):
    """A patch encoder, a projector and a rotary transformer.

    It takes the fields of `VLMSettings` and `TrainingSettings`. Beside "tokens", its losses are "memory"
    if it has one, and "distill" if the batch holds a teacher.

    Example:
        >>> model = SlabVLM(vocabulary=10, width=16, memory=True, frozen=["vision_encoder"])
        >>> batch = {"tokens": torch.tensor([[1, 2, 3]]), "images": torch.rand(1, 1, 8, 8)}
        >>> list(model.training_step(batch).losses)
        ['tokens', 'memory']
    """

    rules = VLM_RULES
    mesh_axes = ("replicate", "shard", "tensor")
    language_model: "SlabDecoder"

    def __init__(self, vocabulary: int, **options: Any) -> None:
        settings, training = VLMSettings.taken_from(vocabulary, options)
        parts = PatchEncoder(settings), Projector(settings), SlabDecoder(settings)
        super().__init__(*parts, frame_shape=settings.frame_shape, **training)
        self.settings = settings

    def extra_losses(
        self, batch: Mapping[str, Any], decoded: Decoded[Tensor], normalizer: Float[Tensor, ""]
    ) -> dict[str, Float[Tensor, ""]]:
        labels = next_token_targets(batch["tokens"], batch["mask"])
        losses = {}
        scored = labels != NO_LABEL
        if decoded.memory_loss is not None:
            losses["memory"] = (decoded.memory_loss * scored.sum(1)).sum() / normalizer
        if "teacher_ids" in batch and decoded.hidden is not None:
            losses["distill"] = bucket_loss(
                decoded.hidden,
                self.language_model.head.weight,
                TeacherTopK[Any](*map(batch.get, TEACHER_KEYS)),
                labels=labels,
                mask=scored,
                normalizer=normalizer,
            ).loss
        return losses

    def split_tensors(self, mesh: DeviceMesh) -> None:
        """Heads, the MLPs' inner width and the vocabulary are divided (Shoeybi et al., 2019)."""
        self.settings.check_tensor_degree(mesh.size())
        plan: dict[str, Any] = {f"slabs.*.{name}": ColwiseParallel() for name in BY_OUTPUT}
        plan |= {f"slabs.*.{name}": RowwiseParallel() for name in BY_INPUT}
        parallelize_module(
            self.language_model, mesh, plan | {"head": ColwiseParallel(use_local_output=False)}
        )


class SlabDecoder(nn.Module):
    """With a memory, the prefix is written to it, and each of the text's last states adds its read."""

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
            for token in tokens[(tokens < 0) | (tokens >= vocabulary)][:1].tolist():
                raise unknown_token(token, vocabulary)
        x = torch.cat([prefix, self.embedding(tokens)], 1)
        present = torch.cat([prefix_mask, attention_mask], 1)
        for slab in self.slabs:
            x = slab(x, present)
        x, memory_loss = x[:, prefix.shape[1] :], None
        if self.ports is not None:
            written = self.ports({"vision": prefix}, {"vision": prefix_mask})
            x = x + self.ports.read("language", x, written.state)
            memory_loss = written.per_example
        hidden = self.norm(x)
        return Decoded(self.head(hidden), hidden, memory_loss=memory_loss)
