"""The entry point for giving a pretrained model a memory."""

from collections.abc import Sequence
from typing import Any, Literal

from torch_impl.hf._memory.model import MemoryModel
from torch_impl.hf._memory.settings import AttachSettings


def attach_memory(
    model: Any,
    stores: Sequence[str] = AttachSettings.stores,
    loss_weight: float = AttachSettings.loss_weight,
    *,
    dim: int = AttachSettings.dim,
    slots: int = AttachSettings.slots,
    rank: int = AttachSettings.rank,
    seed: int = AttachSettings.seed,
    recall: Literal["phrase", "meaning"] = AttachSettings.recall,
    policy_temperature: float = AttachSettings.policy_temperature,
    read_cost: float = AttachSettings.read_cost,
    read_margin: float = AttachSettings.read_margin,
    unanswered_weight: float = AttachSettings.unanswered_weight,
) -> MemoryModel:
    """Give a pretrained causal or vision-language model a memory that it can write texts to.

    The result answers from a written text that is not in its context, once it has been trained to.
    Every read passes through a gate that starts at 0, so attaching leaves the logits unchanged. The
    exception is left padding, because position ids now follow the attention mask. Given labels, the
    model returns

        loss = next-token NLL + loss_weight * sum(the stores' auxiliary losses)

    Args:
        model: A `transformers` model with a language-model head, or peft's wrapper of one. It is
            neither copied nor frozen. Apply LoRA before attaching.
        stores: The stores to attach: any of "neural" (a matrix written by the delta rule), "slots"
            (a fixed number of keys and values) and "adapter" (low-rank fast weights).
        loss_weight: The weight of the auxiliary losses. It must be positive with `recall="meaning"`.
        dim: The size of the neural store's keys, and roughly how many tokens that store can hold.
            With `recall="meaning"`, all stores share these keys.
        slots: The number of slots in the slot store.
        rank: The rank of the adapter.
        seed: Seeds the stores' initial weights. The global random state is left unchanged.
        recall: "meaning" answers reworded questions, and learns a read policy that chooses which
            stores to read, if any. "phrase" only continues a run of tokens that occurs in the source,
            and trains the write/read loss.
        policy_temperature: The temperature of the read policy's target distribution.
        read_cost: The NLL, in nats, that a read must save for the policy to prefer it to no read.
        read_margin: How far a read's logit must exceed that of no read for the policy to take it. It
            trades recall for fewer false reads on unrelated text, and does not change the policy's loss.
        unanswered_weight: The weight in the stores' losses, from 0 to 1, of the tokens that no read
            helps with. At 0, a question about an absent name gets someone else's answer.

    Returns:
        A `MemoryModel` around `model`. Its stores are on the device of the input embeddings, in
        float32, or in float64 for a float64 model.

    Raises:
        TypeError: If `model` has no head, is an encoder-decoder, uses prompt or prefix tuning, or
            already has a memory.
        ValueError: If a setting is invalid, or a store does not support the model's architecture.

    Examples:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import attach_memory
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)).eval()
        >>> model = attach_memory(base, dim=32)
        >>> memory = model.write(torch.tensor([[7, 1, 27, 2]]))
        >>> memory.stores["neural"]["weights"].shape  # [sources, dim, hidden size]
        torch.Size([1, 32, 16])

        Until the gates are trained, the memory has no effect:

        >>> question = torch.tensor([[7, 1]])
        >>> torch.equal(model(question, memory=memory).logits, base(question).logits)
        True

    References:
        Schlag et al.,
        [Linear Transformers Are Secretly Fast Weight Programmers](https://arxiv.org/abs/2102.11174),
        2021

        Behrouz et al., [Titans: Learning to Memorize at Test Time](https://arxiv.org/abs/2501.00663),
        2025
    """
    settings = AttachSettings(
        stores=stores,
        loss_weight=loss_weight,
        dim=dim,
        slots=slots,
        rank=rank,
        seed=seed,
        recall=recall,
        policy_temperature=policy_temperature,
        read_cost=read_cost,
        read_margin=read_margin,
        unanswered_weight=unanswered_weight,
    )
    return MemoryModel(model, settings)
