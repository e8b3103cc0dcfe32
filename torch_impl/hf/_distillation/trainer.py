"""A `transformers.Trainer` with the bucket loss in place of the model's own."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import TrainingArguments

from torch_impl.distill import Divergence, TeacherTopK, bucket_loss, restrict_vocabulary
from torch_impl.hf._distillation import checks
from torch_impl.hf._distillation.batches import (
    LOSS_MASKS,
    TEACHER_KEYS,
    Batch,
    CheckedCollator,
    Collator,
    PromptLength,
    batch_labels,
    is_packed,
    scored_positions,
    with_padding_as_documents,
    without_left_padding,
)
from torch_impl.hf._distillation.headless import (
    LiveTeacher,
    Student,
    check_documents_are_isolated,
    head_input,
)
from torch_impl.hf._distillation.padding import SpecialIds
from torch_impl.hf._distillation.tokenizers import check_same_tokens, find_vocabulary
from torch_impl.hf._spreading import SpreadingTrainer
from twinspec.checks import check_integer
from twinspec.distill import LossSettings

_K = 20
_NEED_LOGITS = ("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")
_TEACHER_ON_CPU = "The teacher stays on the CPU, which is slow. If it fits, pass teacher.to('{}')."
_NOTHING_SCORED = "no token to score: the labels, masks or prompt_length exclude them all."


class DistillationTrainer(SpreadingTrainer):
    """A `transformers.Trainer` that distils a causal model without building the student's logits.

    The loss is `bucket_loss` on the student's last hidden states. With `p` and `q` the teacher's and
    the student's probabilities, at temperature `T`, of the teacher's top `k` tokens and of the tail:

        score = T^2 * divergence(p, q) + ce_weight * CE(label)    where there is a teacher
                fallback_weight * CE(label)                       where a cache has none
        loss  = mean(score + z_weight * logsumexp(logits)^2)

    The mean is over all scored tokens of an optimizer step, across micro-batches and ranks. The
    student's logit scale and soft cap are detected by a forward pass on three tokens. A router's
    `aux_loss` is added to the training loss, with the weight that it has in the student's own loss.

    Args:
        model: The student: a causal model of `transformers`, with or without peft.
        args: The `TrainingArguments`.
        data_collator: By default, examples are padded on the right. With a live teacher, any
            collator that returns `input_ids` works. It may pad on either side, and must mark the
            padding in `attention_mask`.
        train_dataset: A `TeacherCache`; or with `teacher`, lists of token ids or dictionaries with
            `input_ids`. A token is not scored if its `labels` entry is -100, or its
            `completion_mask` or `assistant_masks` entry is 0.
        eval_dataset: A dataset of the same kind, or a dictionary of them.
        teacher: A live teacher with the student's tokenizer. It stays on its devices, and may be
            split over several, or offloaded.
        k: How many of a live teacher's tokens are kept at each position, by default 20. A cache
            keeps the `k` that it was made with.
        temperature: By default the cache's temperature, or 1 with a live teacher.
        divergence: "kl", "reverse_kl", "jsd", "tvd" or "ace", as in `bucket_loss`.
        ce_weight: The weight of the label's cross-entropy where there is a teacher.
        fallback_weight: Its weight where a cache has no teacher. At 0, those tokens are not scored.
        z_weight: The weight of the squared log-sum-exp of the logits.
        label_smoothing: Smooths the cross-entropy terms. By default `args.label_smoothing_factor`.
        prompt_length: How many leading tokens of each sequence are not scored, or a function that
            computes this from its list of ids. It cannot be combined with `data_collator`.
        chunk_size: The most positions whose logits exist at once. By default, from a memory budget.
        teacher_tokenizer: It is compared with `processing_class`. By default each model's tokenizer is
            looked for where the model was loaded from, without a download.
        **options: Passed to `transformers.Trainer`. `compute_loss_func`, `compute_metrics` and
            `preprocess_logits_for_metrics` are not supported, since they need the logits.

    Raises:
        ValueError: If a cache has another temperature, the tokenizers differ, the student's
            logits cannot be rebuilt from its head, or the student is sharded.

    Examples:
        >>> import copy
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> from torch_impl.hf import DistillationTrainer
        >>> teacher = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> student, texts = copy.deepcopy(teacher), [[3, 1, 4, 1], [5, 9, 2]]
        >>> args = TrainingArguments("run", max_steps=2, disable_tqdm=True, use_cpu=True)
        >>> trainer = DistillationTrainer(student, args, train_dataset=texts, teacher=teacher, k=5)
        >>> abs(trainer.evaluate(texts)["eval_loss"]) < 1e-5  # the student equals its teacher
        {'eval_loss': ...}
        True
        >>> trainer.train().global_step
        {'train_runtime': ...}
        2

    References:
        Hinton et al., [Distilling the Knowledge in a Neural Network](https://arxiv.org/abs/1503.02531),
        2015
    """

    loss_is_scaled_for_ga = True
    """Tells the Trainer not to divide the loss by the number of accumulation steps again."""

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *,
        teacher: Any = None,
        k: int | None = None,
        temperature: float | None = None,
        divergence: Divergence = "kl",
        ce_weight: float = 0.0,
        fallback_weight: float = 0.0,
        z_weight: float = 0.0,
        label_smoothing: float | None = None,
        prompt_length: PromptLength = None,
        chunk_size: int | None = None,
        teacher_tokenizer: Any = None,
        **options: Any,
    ) -> None:
        _check_options(options, data_collator, prompt_length)
        checks.check_teacher_type(teacher)
        datasets = [train_dataset]
        datasets += eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        for dataset in datasets:
            checks.check_dataset_type(dataset)
        collator = (
            Collator(prompt_length) if data_collator is None else CheckedCollator(data_collator)
        )
        super().__init__(model, args, collator, train_dataset, eval_dataset, **options)
        self._check_parallelism()
        self.model_accepts_loss_kwargs = True  # for transformers without `loss_is_scaled_for_ga`
        self.temperature = checks.resolve_temperature(datasets, temperature)
        self._is_temperature_explicit = temperature is not None
        if label_smoothing is None:
            label_smoothing = self.args.label_smoothing_factor
        self._loss_options: dict[str, Any] = {
            "divergence": divergence,
            "fallback_weight": fallback_weight,
            "ce_weight": ce_weight,
            "z_weight": z_weight,
            "temperature": self.temperature,
            "label_smoothing": label_smoothing,
            "chunk_size": chunk_size,
        }
        LossSettings(**self._loss_options, logit_scale=1, softcap=None)  # validates them
        if label_smoothing and not (ce_weight or fallback_weight):
            warnings.warn("Label smoothing does nothing while ce_weight is 0.", stacklevel=2)
        self._needs_teacher = fallback_weight == 0 or divergence == "ace"
        self._student = Student(self.model)
        self._teacher = None
        if teacher is not None:
            if teacher.device.type == "cpu" != self.args.device.type:
                warnings.warn(_TEACHER_ON_CPU.format(self.args.device), stacklevel=2)
            self._teacher = LiveTeacher(teacher, _K if k is None else k, self.temperature)
            check_integer("k", self._teacher.k, 1, self._teacher.vocabulary)
        elif k is not None:
            checks.warn_if_k_differs(datasets, k)
        models: list[Any] = [model for model in (self.model, teacher) if model is not None]
        configs = [model.config.get_text_config() for model in models]
        collator.special = SpecialIds.of(*configs, self.processing_class)
        self._teacher_tokenizer = teacher_tokenizer
        self._passed: set[Any] = set()  # the checks that are too slow to repeat
        for dataset in datasets:
            self._check_dataset(dataset)
        self._eval_sums: list[Float[Tensor, "2"]] = []

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Return a step's micro-batches, and the number of scored tokens per rank."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            return batches, None
        counts = (scored_positions(x, needs_teacher=self._needs_teacher).sum() for x in batches)
        count = torch.stack(list(counts)).sum().to(device)
        if not count:
            warnings.warn(f"A step has {_NOTHING_SCORED}", stacklevel=2)
        if not self.args.average_tokens_across_devices:
            return batches, count.clamp(min=1)
        total = self.accelerator.gather(count).sum().clamp(min=1)
        return batches, total.item() / self.accelerator.num_processes

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Return the distillation loss. The optional outputs are `loss` and `per_position`."""
        loss, per_position, _ = self._score(model, inputs, num_items_in_batch)
        return (loss, {"loss": loss, "per_position": per_position}) if return_outputs else loss

    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, None, None]:
        """Return a batch's loss, with None for the logits and the labels."""
        with torch.no_grad():
            loss, per_position, scored = self._score(model, self._prepare_inputs(inputs), None)
        by_example = torch.stack([per_position.sum(-1), scored.sum(-1).to(loss.dtype)], -1)
        self._eval_sums.append(self.accelerator.gather_for_metrics(by_example).sum(0).cpu())
        return loss, None, None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate, and report the loss as a mean over tokens rather than over batches."""
        self._check_dataset(dataloader.dataset)
        self._eval_sums = []
        output: Any = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        if self._eval_sums:
            total, count = torch.stack(self._eval_sums).double().sum(0)
            if not count:
                warnings.warn(f"The dataset has {_NOTHING_SCORED}", stacklevel=2)
            output.metrics[f"{metric_key_prefix}_loss"] = (total / count).item()
        return output

    def _score(self, model: Any, batch: Batch, normalizer: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the loss, each position's score, and the mask of the scored positions."""
        if self._student.model is not self.model:  # `model_init` has made a new one
            self._student = Student(self.model)
        student, head = self._student, self._student.head
        as_given = scored_positions(batch, needs_teacher=self._needs_teacher)
        batch = without_left_padding(batch)
        scored = scored_positions(batch, needs_teacher=self._needs_teacher)
        inputs = {n: x for n, x in batch.items() if n not in ("labels", *LOSS_MASKS, *TEACHER_KEYS)}
        if is_packed(inputs):
            inputs = with_padding_as_documents(inputs)
            self._check_packing(inputs["position_ids"])
        with self.accelerator.autocast():
            teacher = self._teacher_rows(batch, inputs, scored)
            hidden, outputs = head_input(model, head, inputs)
            hidden = hidden[:, :-1]
            output = bucket_loss(
                hidden[scored.to(hidden.device)].to(head.weight.device),
                head.weight,
                teacher,
                labels=batch_labels(batch)[:, 1:][scored],
                bias=getattr(head, "bias", None),
                normalizer=normalizer,
                **student.logit_transform._asdict(),
                **self._loss_options,
            )
        loss, scores = (x.to(scored.device) for x in (output.loss, output.per_position))
        if isinstance(auxiliary := outputs.get("aux_loss"), Tensor):
            share = 1 if normalizer is None else output.weight_sum.to(loss) / normalizer
            loss = loss + student.auxiliary_weight * share * auxiliary.to(loss)
        return loss, scores.new_zeros(scored.shape).masked_scatter(as_given, scores), scored

    def _teacher_rows(self, batch: Batch, inputs: Batch, scored: Tensor) -> TeacherTopK[Tensor]:
        if self._teacher is None:
            if any(name not in batch for name in TEACHER_KEYS):
                raise checks.no_teacher_error()
            return TeacherTopK(*(batch[name][:, 1:][scored] for name in TEACHER_KEYS))
        if "teacher_ids" in batch:
            raise ValueError("the batch has a cached teacher, and teacher is given too")
        teacher_size, student_size = self._teacher.vocabulary, self._student.vocabulary
        if teacher_size != student_size:
            checks.check_tokens(int(inputs["input_ids"].max()), teacher_size, student_size)
        rows = self._teacher(inputs, scored)
        return (
            restrict_vocabulary(rows, torch.arange(student_size))
            if teacher_size > student_size
            else rows
        )

    def _check_dataset(self, dataset: Any) -> None:
        if self._teacher is None:
            checks.check_cached(
                dataset,
                self._student.vocabulary,
                self.temperature,
                is_explicit=self._is_temperature_explicit,
            )
        else:
            checks.check_live(dataset, self._teacher, self._student.vocabulary)
        teachers = {(x.info.model, x.info.vocab_size) for x in checks.caches_in(dataset)}
        if self._teacher is not None:
            teachers = {(self._teacher.model.config.name_or_path, self._teacher.vocabulary)}
        for name, size in teachers - self._passed:
            ours = find_vocabulary(self.processing_class, self._student.model.config.name_or_path)
            theirs = find_vocabulary(self._teacher_tokenizer, name)
            check_same_tokens(theirs, ours, (size, self._student.vocabulary))
            self._passed.add((name, size))

    def _check_packing(self, positions: Tensor) -> None:
        kind = min(len(positions), 2), int(positions[:, 0].any())
        if kind not in self._passed:
            check_documents_are_isolated(self._student.model, "student", *kind)
            if self._teacher is not None:
                check_documents_are_isolated(self._teacher.model, "teacher", *kind)
            self._passed.add(kind)

    def _check_parallelism(self) -> None:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if is_sharded or getattr(self.accelerator, "parallelism_config", None):
            raise ValueError(
                "DistillationTrainer needs the whole student in each process, and one process for "
                "each GPU; launch it with torchrun, and without FSDP or DeepSpeed"
            )

    def _set_signature_columns_if_needed(self) -> None:
        """The Trainer drops columns that the model does not take, and has no public way to keep one."""
        super()._set_signature_columns_if_needed()
        columns: Any = self._signature_columns
        columns += [
            name
            for name in ("labels", "seq_lengths", *LOSS_MASKS, *TEACHER_KEYS)
            if name not in columns
        ]


def _check_options(options: Mapping[str, Any], collator: Any, prompt_length: PromptLength) -> None:
    if unsupported := [name for name in _NEED_LOGITS if options.get(name) is not None]:
        raise ValueError(f"{unsupported[0]} needs the student's logits, which are never built")
    if prompt_length is not None and collator is not None:
        raise ValueError(
            "prompt_length and data_collator are both given; set the labels in data_collator instead"
        )
    if prompt_length is not None and not callable(prompt_length):
        check_integer("prompt_length", prompt_length)
