"""Reinforcement learning on prompts."""

import math
import warnings
from copy import copy
from functools import partial
from itertools import compress
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from tokenloom.graphs.run.loader import Loader
from tokenloom.graphs.trainers.common import require_methods, with_attributes
from tokenloom.graphs.trainers.trl.base import TrlWithLoaders
from tokenloom.graphs.trainers.trl.groups import Groups
from tokenloom.graphs.trainers.trl.reward_fields import field_names, refuse_unknown_fields, report_no_answer
from tokenloom.nodes.steps.media.processor import Processor
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.media import BatchItem

require_methods(GRPOTrainer, "_tokenize_prompts", "_calculate_rewards", "_generate_and_score_completions")
_REUSE = (
    "does not work with a loader: an optimizer step generates its own completions, once, so that no checkpoint holds "
    "half-used ones. Leave it out, and size the step with batch_size and gradient_accumulation_steps."
)
_STALLS = (
    "A prompt has no image or clip, so the ranks could wait for each other for ever. Leave such prompts out with a "
    "filter, or train with DDP and ddp_find_unused_parameters=True."
)
_WEIGHTS = "weights_of_lines"


class LoaderGRPOTrainer(TrlWithLoaders, GRPOTrainer):  # type: ignore[misc]
    """A GRPOTrainer whose `train_dataset` or `eval_dataset` may be a `prompts` loader.

    It takes its parent's arguments, and `check` as LoaderTrainer does. The loader's `batch_size` counts prompts, each
    of which gets `num_generations` completions. All of an optimizer step's are generated at once, and used once.
    """

    _parent, _config, _takes = GRPOTrainer, GRPOConfig, "prompts"
    _loaders_options: ClassVar[dict[str, str]] = {"shuffle_dataset": "shuffle"}
    _step: int

    def _lines_in_batch(self, args: Any, loader: Loader[Any]) -> int:
        if args.num_iterations != 1:
            raise OptionError(f"num_iterations={args.num_iterations} {_REUSE}")
        lines, given = loader.layout.batch_size * args.num_generations, args.per_device_train_batch_size
        accumulate = args.gradient_accumulation_steps
        if args.steps_per_generation != accumulate:
            if args.generation_batch_size != lines * args.world_size * accumulate:
                raise OptionError(f"steps_per_generation, or the generation_batch_size that set it, {_REUSE}")
            warnings.warn(
                "steps_per_generation has no effect on a loader: each generation is one step's.", stacklevel=3
            )
        if given not in (lines, type(args).per_device_train_batch_size):
            remedy = f"A batch has its batch_size times num_generations, which is {lines} completions."
            warnings.warn(f"per_device_train_batch_size has no effect on a loader. {remedy}", stacklevel=3)
        args.steps_per_generation, args.generation_batch_size = accumulate, lines * args.world_size * accumulate
        return int(lines)

    def _before_parent(self, given: dict[str, Any], loaders: list[Loader[Any]]) -> None:
        for name in ("tools", "environment_factory") if loaders else ():
            if given.get(name):
                raise OptionError(f"{name} would change the prompts after the loader has made them. Use a dataset.")
        self._fields = {loader: field_names(loader) for loader in loaders}
        if isinstance(given.get("train_dataset"), Loader) and not given.get("rollout_func"):
            refuse_unknown_fields(given.get("reward_funcs"), set().union(*self._fields.values()))
        for loader in loaders:
            if processor := loader.assembly.form.processor:
                _fit_to_items(given, processor)
            # TRL finds the token that ends a completion in the tokenizer's template.
            if (template := loader.assembly.form.chat_template) and loader.encoder:
                tokenizer = given["processing_class"] = copy(given["processing_class"])
                tokenizer.chat_template = loader.encoder.tokenizer.get_chat_template(template)

    def _report_other_padding(self, loader: Loader[Any]) -> None:
        """TRL pads the prompts itself."""

    def log(self, *args: Any, **kwargs: Any) -> None:
        """TRL's count of tokens stays, since the loader's lacks the completions."""
        super(TrlWithLoaders, self).log(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if self.loader is None or not batches:
            return batches, count
        self._step = 0  # By this TRL knows when to generate, and a short step would put it out of count.
        return [self._groups_of(batches, self.num_generations)] * len(batches), count

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, Groups):
            return super().training_step(model, inputs, *args, **kwargs)
        sizes = dict.fromkeys(("steps_per_generation", "gradient_accumulation_steps"), inputs.batches)
        with with_attributes(self.args, per_device_train_batch_size=len(inputs) // inputs.batches, **sizes):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        groups = self._groups_of([inputs], self.num_generations_eval) if isinstance(inputs, Batch) else inputs
        return super().prediction_step(model, groups, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """In a short step TRL gets a batch's real lines alone, and its loss is weighed by their share."""
        if _WEIGHTS not in inputs:
            return super().compute_loss(model, inputs, *args, **kwargs)
        is_real, share = inputs[_WEIGHTS] > 0, inputs[_WEIGHTS].mean()
        lines = is_real | ~is_real.any()
        theirs = {name: _of_lines(value, lines) for name, value in inputs.items()}
        theirs["num_items_in_batch"] = inputs["num_items_in_batch"] * share  # A loss that divides by it needs no share.
        gather, even = self.accelerator.gather, partial(self.accelerator.pad_across_processes, pad_index=math.nan)
        with with_attributes(self.accelerator, gather=lambda value: gather(even(value) if value.ndim else value)):
            return super().compute_loss(model, theirs, *args, **kwargs) * share

    def _groups_of(self, batches: list[Batch], copies: int) -> Groups:
        if self._batches_of not in self._fields:
            self._fields[self._batches_of] = field_names(self._batches_of)
        real = self._rows_of_ranks(sum(batch.info.filler.count(False) for batch in batches))
        groups = Groups(batches, real.tolist(), copies, set().union(*self._fields.values()))
        needs_all = not getattr(self.model_wrapped, "find_unused_parameters", True)
        needs_all |= self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self._batches_of.assembly.form.processor and needs_all and not self._rows_of_ranks(all(groups.items)).all():
            raise OptionError(_STALLS)
        report_no_answer(self.reward_funcs, groups.fields)
        return groups

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        if not isinstance(inputs, Groups):
            return super()._generate_and_score_completions(inputs)
        # What follows the ids differs between TRL's versions. It takes the items for images, and hands them back.
        images = [inputs.items] if self._batches_of.assembly.form.processor else self._tokenize_prompts(["?"])[1:]
        with with_attributes(
            self,
            _tokenize_prompts=lambda _: (inputs.ids, *images),
            log_multimodal=False,
            _calculate_rewards=partial(self._rewards_of_real, self._calculate_rewards),
            chat_template_kwargs=getattr(self._batches_of.options, "chat_template_kwargs", None) or {},
        ):
            scored = super()._generate_and_score_completions(inputs)
        if inputs.scale != 1:
            scored["completion_mask"][inputs.real :] = 0
            targets = (scored["completion_mask"] * scored.get("tool_mask", 1)).sum()
            scored["num_items_in_batch"] = self.accelerator.gather(targets).sum()
            scored[_WEIGHTS] = (torch.arange(len(inputs), device=targets.device) < inputs.real) * inputs.scale
        return scored

    def _get_image_inputs(self, images: Any, input_ids: Any) -> Any:
        """The loader's tensors, where TRL would run the processor again for each pass of the model."""
        processor = hasattr(self, "_batches_of") and self._batches_of and self._batches_of.assembly.form.processor
        if not processor or not all(isinstance(item, BatchItem) for line in images for item in line or ()):
            return super()._get_image_inputs(images, input_ids)
        return self._prepare_input(processor.inputs(input_ids, [line or () for line in images])[0])

    def _rewards_of_real(self, calculate: Any, groups: Groups, *columns: list[Any]) -> Any:
        """A filler's is NaN, which TRL leaves out of all that it works out. No function of the user's sees one."""
        records = [fields | example for fields, example in zip(groups.fields, groups, strict=True)]
        gather, fillers, functions = grpo_trainer.gather, len(groups) - groups.real, self.reward_funcs
        if not groups.real:  # A sharded reward model needs all ranks.
            functions = [one if isinstance(one, torch.nn.Module) else lambda **_: [0] for one in functions]

        def gather_with_fillers(rewards: torch.Tensor) -> Any:
            return gather(pad(rewards[: groups.real], (0, 0, 0, fillers), value=math.nan))

        with with_attributes(grpo_trainer, gather=gather_with_fillers), with_attributes(self, reward_funcs=functions):
            rewards = calculate(*(column[: groups.real or 1] for column in (records, *columns)))
        for logged in self._pending_extra_logs.values():
            logged += [None] * fillers
        return rewards


def _fit_to_items(given: dict[str, Any], processor: Processor) -> None:
    if not hasattr(GRPOTrainer, "_get_image_inputs"):
        raise OptionError('With a processor, GRPO needs TRL 1.21 or a later one like it. Run: pip install "trl>=1.21"')
    args, settings = given["args"], given["args"].generation_kwargs or {}
    if args.use_vllm or given.get("rollout_func"):
        raise OptionError("use_vllm and rollout_func would not get the loader's images. Use a dataset.")
    # The model would take such a token in a completion for a part of an item.
    filled = {medium.token_id for medium in processor.media.values()}
    args.generation_kwargs = settings | {"suppress_tokens": sorted(filled.union(settings.get("suppress_tokens") or ()))}
    if "image" not in processor.media:  # TRL takes any processor for one of images.
        given["processing_class"] = getattr(given["processing_class"], "tokenizer", given["processing_class"])


def _of_lines(value: Any, chosen: torch.Tensor) -> Any:
    if isinstance(value, list):
        return list(compress(value, chosen.tolist()))
    return value[chosen] if value.ndim else value
