"""A `transformers.Trainer` with the bucket loss in place of the model's own."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import TrainingArguments

from torch_impl.distill import (
    BucketLossOutput,
    Divergence,
    TeacherTopK,
    bucket_loss,
    restrict_vocabulary,
)
from torch_impl.hf._distillation import checks
from torch_impl.hf._distillation.batches import (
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
from torch_impl.hf._distillation.records import apply_sft_settings, takes_raw_records, tokenized
from torch_impl.hf._distillation.sampling import IS_OWN_SAMPLE, Sampler, is_on_policy
from torch_impl.hf._distillation.tokenizers import check_same_tokens, find_vocabulary
from torch_impl.hf._layout import context_length
from torch_impl.hf._spreading import SpreadingTrainer
from twinspec.chat import LOSS_MASKS, RECORD_KEYS, SequenceReader, SpecialIds
from twinspec.checks import check_integer
from twinspec.distill import LossSettings, every_result

_K, _MAX_NEW_TOKENS = 20, 256
_TERMS = ("teacher_loss", "label_loss")
_NOT_INPUTS = ("labels", "source_ids", "source_mask", IS_OWN_SAMPLE, *LOSS_MASKS, *TEACHER_KEYS)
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
    The logs give the divergence's part as `teacher_loss`, and the cross-entropy's as `label_loss`.

    Args:
        model: The student: a causal model of `transformers`, with or without peft.
        args: The `TrainingArguments`. Settings of the data in TRL's `SFTConfig` are honoured or refused.
        data_collator: By default, examples are padded on the right. With a live teacher, any
            collator that returns `input_ids` works. It may pad on either side, and must mark the
            padding in `attention_mask`.
        train_dataset: A `TeacherCache`. With `teacher`, it is a `ChatDataset`; a dataset or a file of
            conversations or texts, which `processing_class` tokenizes; or lists of token ids or
            dictionaries with `input_ids`. Only a conversation's answers are scored. A token is not
            scored if its `labels` entry is -100, or its `completion_mask` or `assistant_masks` is 0.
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
        on_policy: The share of steps on which the student samples each example's last answer itself.
            On the other steps, the teacher samples the answers that the dataset lacks. A text or a
            list of ids that marks no answer is a prompt.
        max_new_tokens: The most tokens in a sampled answer. By default it is that of the student's
            `generation_config`, or else 256.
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

        Agarwal et al., [On-Policy Distillation of Language Models](https://arxiv.org/abs/2306.13649), 2024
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
        on_policy: float = 0.0,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> None:
        checks.check_options(options, data_collator, prompt_length)
        checks.check_teacher_type(teacher)
        checks.check_on_policy(on_policy, max_new_tokens, teacher)
        models: list[Any] = [x for x in (model, teacher) if hasattr(x, "config")]
        context = context_length(*models) if models else math.inf
        is_truncated = (getattr(args, "max_length", None) or math.inf) <= context
        reader = SequenceReader(
            tokenizer=options.get("processing_class"),
            missing_tokenizer="pass the tokenizer as processing_class",
            context=math.inf if is_truncated else context,
            text_key=getattr(args, "dataset_text_field", "text"),
            allow_prompts=on_policy > 0,
        )
        self._reader = None if takes_raw_records(args, data_collator) else reader
        collator = (
            Collator(reader, prompt_length)
            if data_collator is None
            else CheckedCollator(data_collator)
        )
        apply_sft_settings(args, collator, train_dataset)
        datasets = [train_dataset := tokenized(train_dataset, self._reader)]
        if isinstance(eval_dataset, dict):
            eval_dataset = {name: tokenized(x, self._reader) for name, x in eval_dataset.items()}
            datasets += eval_dataset.values()
        else:
            datasets.append(eval_dataset := tokenized(eval_dataset, self._reader))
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
        models = [model for model in (self.model, teacher) if model is not None]
        configs = [model.config.get_text_config() for model in models]
        collator.special = SpecialIds.of(*configs, self.processing_class)
        self._teacher_tokenizer = teacher_tokenizer
        self._passed: set[Any] = set()  # the checks that are too slow to repeat
        for dataset in datasets:
            self._check_dataset(dataset)
        self._on_policy = on_policy
        if self._teacher and on_policy:
            generation = [model.generation_config for model in models]
            self._sampler = Sampler(
                max_new_tokens=max_new_tokens or generation[0].max_new_tokens or _MAX_NEW_TOKENS,
                context=context_length(*models),
                vocabulary=min(self._student.vocabulary, self._teacher.vocabulary),
                end_ids=SpecialIds.of(*configs, *generation, self.processing_class).last,
            )
        self._eval_sums: list[Float[Tensor, "4"]] = []
        # The two terms' sums over the steps since the last log, and the number of those steps.
        self._term_sums, self._steps = torch.zeros(len(_TERMS), device=self.args.device), 0

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the loader of a dataset, which is tokenized first if necessary."""
        is_named = isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict)
        return super().get_eval_dataloader(
            eval_dataset if is_named else tokenized(eval_dataset, self._reader)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader of a dataset, which is tokenized first if necessary."""
        return super().get_test_dataloader(tokenized(test_dataset, self._reader))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Return a step's micro-batches, and the number of scored tokens per rank."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            return batches, None
        self._steps += 1
        if self._on_policy:
            step = self.state.global_step
            by_student = is_on_policy(step, self._on_policy)
            batches = [self._sampled(x, by_student, step + 1, at) for at, x in enumerate(batches)]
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
        output, auxiliary, scored = self._score(model, inputs, normalizer=num_items_in_batch)
        loss = output.loss
        if isinstance(auxiliary, Tensor):
            share = 1 if num_items_in_batch is None else output.weight_sum / num_items_in_batch
            loss = loss + self._student.auxiliary_weight * share * auxiliary.to(loss)
        if self.is_in_train and model.training:
            self._term_sums += torch.stack([output.teacher_loss, output.label_loss]).to(
                self._term_sums
            )
        per_position = _spread(output.per_position, scored)
        return (loss, {"loss": loss, "per_position": per_position}) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        """Log as `transformers.Trainer` does, with the two terms of the training loss."""
        if "loss" in logs and self._steps:
            means = self.accelerator.gather(self._term_sums[None]).mean(0) / self._steps
            logs.update(zip(_TERMS, means.tolist(), strict=True))
        if "loss" in logs or "train_loss" in logs:
            self._term_sums, self._steps = torch.zeros_like(self._term_sums), 0
        super().log(logs, *args, **options)

    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, None, None]:
        """Return a batch's loss, with None for the logits and the labels."""
        batch = self._prepare_inputs(inputs)
        if self._on_policy:  # with the same seeds each time, and so the same answers
            batch = self._sampled(batch, False, 0, len(self._eval_sums))
        with torch.no_grad():
            output, _, scored = self._score(model, batch, reduction="none")
        terms = output.loss, output.teacher_loss, output.label_loss, torch.ones_like(output.loss)
        by_example = torch.stack([_spread(x, scored).sum(-1) for x in terms], -1)
        self._eval_sums.append(self.accelerator.gather_for_metrics(by_example).sum(0).cpu())
        return output.loss.sum() / max(1, len(output.loss)), None, None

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
            *totals, count = torch.stack(self._eval_sums).double().sum(0)
            if not count:
                warnings.warn(f"The dataset has {_NOTHING_SCORED}", stacklevel=2)
            for name, total in zip(("loss", *_TERMS), totals, strict=True):
                output.metrics[f"{metric_key_prefix}_{name}"] = (total / count).item()
        return output

    def _sampled(self, batch: Batch, by_student: bool, *seed: int) -> Batch:
        model = self.model if by_student or self._teacher is None else self._teacher.model
        seeds = [self.args.seed, self.args.process_index, *seed]
        with self.accelerator.autocast():
            return self._sampler.with_answers(batch, model, seeds, replace=by_student)

    def _score(
        self, model: Any, batch: Batch, **reduction: Any
    ) -> tuple[BucketLossOutput[Tensor], Any, Bool[Tensor, "B T-1"]]:
        """Returns the loss over the scored positions, any router's loss, and those positions' mask."""
        if self._student.model is not self.model:  # `model_init` has made a new one
            self._student = Student(self.model)
        student, head = self._student, self._student.head
        as_given = scored_positions(batch, needs_teacher=self._needs_teacher)
        batch = without_left_padding(batch)
        scored = scored_positions(batch, needs_teacher=self._needs_teacher)
        inputs = {n: x for n, x in batch.items() if n not in _NOT_INPUTS}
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
                # The student's own samples are no true labels.
                labels=None if IS_OWN_SAMPLE in batch else batch_labels(batch)[:, 1:][scored],
                bias=getattr(head, "bias", None),
                **reduction,
                **student.logit_transform._asdict(),
                **self._loss_options,
            )
        output = BucketLossOutput(*(x.to(scored.device) for x in every_result(output)))
        return output, outputs.get("aux_loss"), as_given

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
        kept = ["labels", "seq_lengths", *LOSS_MASKS, *TEACHER_KEYS]
        if isinstance(self.data_collator, Collator):  # which tokenizes the records of a stream
            kept += [*RECORD_KEYS, self.data_collator.reader.text_key]
        columns += [name for name in kept if name not in columns]


def _spread(values: Float[Tensor, "N"], scored: Bool[Tensor, "B T-1"]) -> Float[Tensor, "B T-1"]:
    return values.new_zeros(scored.shape).masked_scatter(scored, values)
