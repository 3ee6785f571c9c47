"""Sampling with vLLM inside the training processes. docs/scaling.md lists what it relies on."""

import gc
import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from outrider import distributed
from outrider.config.engine import VllmConfig
from outrider.config.sampling import SamplingParams
from outrider.errors import InputError, first_line
from outrider.inference.base import Finished, Job, Sampler, SamplerSettings
from outrider.models.architecture import is_multimodal
from outrider.models.fast_path import TEXT
from outrider.models.forward_passes import forward_passes
from outrider.models.policy import Policy
from outrider.types import Completion, Ints, Metrics

RELOAD_LOGGER = "vllm.model_executor.model_loader.reload.layerwise"
"""This logger warns at every reload that rotary embeddings got no weights. They have none."""
CHAT_LOGGER = "vllm.renderers.base"
"""This one logs a traceback as it tries a chat template without a tokenizer. We send tokens."""
CHECKED_TOKENS, LARGEST_GAP = 16, 0.25
"""At start, vLLM's log-probs of this many tokens must be this close to the policy's, on average."""


class VllmSampler(Sampler):
    """A `Sampler` that runs vLLM colocated with the learner, and puts it to sleep in between.

    Each turn of an episode is a request, which finds the earlier turns in vLLM's prefix cache.
    """

    def __init__(self, policy: Policy, config: VllmConfig, longest: int, concurrent: int) -> None:
        # vLLM runs in this process, so that weights pass as tensors and tensor-parallel ranks
        # stay in step.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        import vllm

        self.vllm = vllm
        self.can_sleep, self.awake = policy.hardware.cuda, False
        self.request_ids = count()
        self.owns_process_group, self.checked = not torch.distributed.is_initialized(), False
        logging.getLogger(RELOAD_LOGGER).addFilter(lambda note: "Rotary" not in note.getMessage())
        logging.getLogger(CHAT_LOGGER).addFilter(lambda note: "warmup" not in note.getMessage())
        backend = "external_launcher" if distributed.world_size() > 1 else "uni"
        required: dict[str, Any] = {
            "dtype": policy.hardware.dtype,
            "tensor_parallel_size": config.tensor_parallel,
            "distributed_executor_backend": backend,
            "enable_sleep_mode": self.can_sleep,
            "load_format": "dummy",  # the weights always come from the policy
            "skip_tokenizer_init": True,
            # By default vLLM takes top-k and penalties from the checkpoint, and reports log-probs
            # from before the temperature.
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
        }
        if is_multimodal(policy.source.config):
            required["language_model_only"] = True
        if clash := required.keys() & config.options.keys():
            raise InputError(f"--vllm.options cannot set {min(clash)}: training depends on it.")
        defaults: dict[str, Any] = {
            "max_model_len": min(longest, policy.source.context_length or longest),
            "max_num_seqs": concurrent,
            "enable_prefix_caching": True,
            "revision": policy.source.revision,
        }
        if self.can_sleep:
            defaults["gpu_memory_utilization"] = config.memory_share
        torch.cuda.empty_cache()
        try:
            with _sparing_the_classes_of(policy.model):
                self.llm: Any = vllm.LLM(policy.source.name, **defaults | config.options | required)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise _refusal(policy, _reason(error)) from error
        if self.can_sleep:
            self.llm.sleep(level=2)

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Wake vLLM, and stream the policy's weights into it one tensor at a time."""
        self.sleep()
        self.settings = settings
        if self.can_sleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        try:
            weights = checkpoint_weights(policy)
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except (ValueError, KeyError) as error:
            raise _refusal(policy, f"it does not take its weights: {_reason(error)}") from error
        if not policy.hardware.cuda:
            self.llm.apply_model(_repack_for_cpu)
        if self.can_sleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM has kept prompts that the old weights read.")
        self.awake = True
        if not self.checked:
            self._check_against(policy)

    def steps(self, queue: deque[Job]) -> Iterator[Finished]:
        engine = self.llm.llm_engine
        running: dict[str, tuple[Job, int]] = {}
        done: defaultdict[Job, dict[int, Completion]] = defaultdict(dict)
        while queue or running:
            while queue:
                job = queue.popleft()
                (prompt,) = engine.renderer.render_cmpl([{"prompt_token_ids": job.prompt.tolist()}])
                for index, seed in enumerate(job.seeds.tolist()):
                    name = str(next(self.request_ids))
                    running[name] = job, index
                    engine.add_request(name, prompt, self._sampling_params(job, seed))
            finished = []
            for result in engine.step():
                job, index = running.pop(result.request_id)
                done[job][index] = self._completion(result.outputs[0])
                if len(done[job]) == len(job.seeds):
                    finished.append((job, [each for _, each in sorted(done.pop(job).items())]))
            yield finished

    def sleep(self) -> Metrics:
        if self.awake and self.can_sleep:
            self.llm.sleep(level=2)  # the weights are about to change, so they are not kept
        self.awake = False
        return {}

    def close(self) -> None:
        if self.llm is None:
            return
        core, self.llm, self.awake = self.llm.llm_engine.engine_core, None, False
        if self.owns_process_group:
            core.shutdown()
        else:  # a full shutdown would destroy the process group, which the run still needs
            core.engine_core.model_executor.shutdown()
            self.vllm.distributed.parallel_state.destroy_model_parallel()
        del core
        gc.unfreeze()  # vLLM has hidden all objects so far from the collector
        gc.collect()
        torch.cuda.empty_cache()

    def _check_against(self, policy: Policy) -> None:
        """Refuse a model that vLLM computes differently, as it does if it has missed a weight."""
        tokens = policy.source.tokenizer.encode(TEXT, add_special_tokens=False)
        prompt, settings = np.resize(tokens, 4), self.settings
        longest = self.llm.llm_engine.model_config.max_model_len - len(prompt)
        params = SamplingParams(max_new_tokens=max(1, min(CHECKED_TOKENS, longest)))
        self.settings = settings._replace(params=params, end_tokens=frozenset(), stops=None)
        ((_, (sample,)),) = self.generate(deque([Job(prompt, np.zeros(1, np.uint64))]))
        self.settings = settings
        expected = _logprobs(policy, np.append(prompt, sample.tokens))[-len(sample.tokens) :]
        gap = max(distributed.gather(float(abs(expected - sample.logprobs).mean())))
        if not gap <= LARGEST_GAP:
            raise _refusal(policy, f"its log-probs are {gap:.2f} nats from those of transformers")
        self.checked = True

    def _sampling_params(self, job: Job, seed: int) -> Any:
        settings = self.settings
        return self.vllm.SamplingParams(
            seed=seed >> 1,
            max_tokens=settings.limit(job),
            temperature=settings.params.temperature,
            top_p=settings.params.top_p,
            top_k=settings.params.top_k,
            stop_token_ids=sorted(settings.end_tokens),
            logprobs=0,
            detokenize=False,
            output_kind=self.vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )

    def _completion(self, output: Any) -> Completion:
        tokens = np.array(output.token_ids, np.int32)
        pairs = zip(output.logprobs, output.token_ids, strict=True)
        logprobs = np.array([step[token].logprob for step, token in pairs], np.float32)
        # vLLM reports no entropy, so −log p, an unbiased estimate of it, takes its place.
        return self.settings.ended(tokens, logprobs, -logprobs)


def checkpoint_weights(policy: Policy) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the policy's weights as its checkpoint has them, which is what vLLM's loaders read.

    transformers renames weights and stacks experts as it loads. This undoes it, a layer at a time.
    """

    def layer_of(pair: tuple[str, torch.Tensor]) -> str:
        return found[0] if (found := re.match(r".*?\.\d+\.", pair[0])) else pair[0]

    for _, weights in groupby(policy.weights(policy.hardware.dtype), layer_of):
        yield from revert_weight_conversion(policy.skeleton, dict(weights)).items()


@contextmanager
def _sparing_the_classes_of(model: torch.nn.Module) -> Iterator[None]:
    """Keep a model's classes usable outside vLLM.

    vLLM runs some families with the classes of transformers, which it patches in place so that
    they can only be built and called within its engine.
    """
    constructors: dict[Any, Any] = {type(m): type(m).__init__ for m in model.modules()}
    try:
        yield
    finally:
        for kind, constructor in constructors.items():
            if kind.__init__ is not constructor:
                kind.__init__, kind.do_not_compile = constructor, True


def _repack_for_cpu(model: Any) -> None:
    """Pack what vLLM's CPU kernels read in a layout of their own, and its reload leaves out."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if hasattr(module, "num_embeddings") and hasattr(module, "cpu_linear"):  # a tied LM head
            method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight") and getattr(method, "moe_kernel", None):  # experts
            method.moe_kernel.fused_experts.process_weights_after_loading(module)


@torch.no_grad()
def _logprobs(policy: Policy, tokens: Ints) -> Any:
    """Return the policy's log-prob of each token but the first."""
    ((*_, run),) = forward_passes([tokens[:-1]], len(tokens), policy.fast)

    def logits() -> torch.Tensor:
        if not policy.fast_path:
            return run(policy)
        with policy.hardware.autocast():
            raw = policy.model.get_output_embeddings()(run(policy))
        return policy.fast_path.head.tempered(raw, 1)

    table = policy.run(logits).float().log_softmax(-1).cpu().numpy()
    return table[np.arange(len(table)), tokens[1:]]


def _reason(error: Exception) -> str:
    """Return vLLM's message, without pydantic's wrapping or a list of all that it supports."""
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else first_line(error)
    return text.removeprefix("Value error, ").partition(" Supported architectures")[0][:400]


def _refusal(policy: Policy, reason: str) -> InputError:
    kind = policy.source.config.model_type
    return InputError(
        f"vLLM cannot run {policy.source.name}, a {kind} model ({reason.rstrip('.')}). The "
        f"built-in sampler runs every model: leave out --sampler vllm."
    )
