"""Setting up a run as far as is possible without loading weights."""

import logging
from typing import NamedTuple

from outrider import distributed
from outrider.algorithms.method import Method
from outrider.config.training import TrainConfig
from outrider.data.dataset import read_training
from outrider.episodes.toolbox import with_toolbox
from outrider.errors import InputError
from outrider.evaluation.eval_sets import EvalSet, training_sets
from outrider.models.lora_checks import check_lora
from outrider.models.policy import NO_SHARDING
from outrider.models.source import ModelSource, inspect_model
from outrider.rollouts.runtime import Runtime
from outrider.runs.sources import as_configured
from outrider.training.held_out import hold_out
from outrider.training.trackers import check_trackers

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """A run's method, runtime, evaluation sets and reference model, with no weights loaded."""

    method: Method
    runtime: Runtime
    eval_sets: list[EvalSet]
    reference: ModelSource | None


def prepare(config: TrainConfig) -> Prepared:
    """Read the data and check the settings, so that bad input fails before any weights load."""
    method = Method(config)
    check_trackers(config)
    source = as_configured(inspect_model(config.model, config.revision, config.base_model), config)
    if config.base_model and not source.adapter:
        raise InputError(f"--base-model is for an adapter, and {config.model} is not one.")
    check_lora(source, config.lora)
    if source.four_bit:
        _check_four_bits(config)
    reference = None
    if config.reference:
        # Next to a 4-bit policy, the KL penalty would otherwise measure the quantisation.
        reference = inspect_model(config.reference).in_four_bits(source.four_bit or None)
        reference = as_configured(reference, config)
    if reference and _architecture(reference) != _architecture(source):
        raise InputError(
            f"--reference {config.reference} must have the architecture and the vocabulary of "
            f"--model, as another checkpoint of it has."
        )
    if config.has_episodes:
        method.check_domains({"multi-turn"})
    config, toolbox = with_toolbox(config)
    dataset = read_training(config.data, config)
    method.check_domains({example.domain for example in dataset.items})
    eval_sets = training_sets(config)
    for warning in hold_out(dataset, eval_sets, config):
        logger.warning(warning)
    if config.keep_best and config.keep_best > (most := eval_sets[0].params.samples):
        raise InputError(f"--keep-best {config.keep_best} needs more than {most} --eval-samples.")
    held_out = [(each.dataset, each.params.max_new_tokens) for each in eval_sets]
    runtime = Runtime(config, source, [(dataset, config.max_new_tokens), *held_out], toolbox)
    by_score = {"--keep-best": config.keep_best, "--patience": config.patience}
    by_score |= {"--stop-at": config.stop_at is not None, "This run": config.require_verdicts}
    needing = [*method.needing_verdicts(), *(name for name, used in by_score.items() if used)]
    runtime.rewards.rule.needed_by = next(iter(needing), None)
    return Prepared(method, runtime, eval_sets, reference)


def _check_four_bits(config: TrainConfig) -> None:
    if not config.lora.rank:
        raise InputError("Weights in 4 bits cannot be trained. Add adapters, as by --lora.rank 16.")
    if config.offload or max(distributed.world_size(), config.plan.ranks or 1) > 1:
        raise InputError(NO_SHARDING)


def _architecture(source: ModelSource) -> tuple[object, ...]:
    config = source.config.get_text_config()
    shape = config.hidden_size, config.num_hidden_layers, config.vocab_size
    return config.model_type, shape, source.tokenizer.get_vocab()
