"""Sampling with vLLM inside the training processes. docs/scaling.md lists what it relies on."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch

from outrider import distributed
from outrider.config.engine import VllmConfig
from outrider.errors import InputError
from outrider.inference.base import Job, SamplerSettings
from outrider.models.policy import Policy
from outrider.types import Completion, Metrics

RELOAD_LOGGER = "vllm.model_executor.model_loader.reload.layerwise"
"""This logger warns at every reload that rotary embeddings got no weights. They have none."""


class VllmSampler:
    """A `Sampler` that runs vLLM colocated with the learner, and puts it to sleep in between."""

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
        # On the CPU, vLLM keeps a packed copy of a tied output layer, which a reload misses.
        model = policy.source.config
        has_head = model.model_type not in ("gemma", "gemma2")
        self.untie_head = model.tie_word_embeddings and has_head and not policy.hardware.cuda
        logging.getLogger(RELOAD_LOGGER).addFilter(lambda note: "Rotary" not in note.getMessage())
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
        if self.untie_head:
            required["hf_overrides"] = {"tie_word_embeddings": False}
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
        self.llm = vllm.LLM(policy.source.name, **defaults | config.options | required)
        if self.can_sleep:
            self.llm.sleep(level=2)

    def update_weights(self, policy: Policy, settings: SamplerSettings) -> None:
        """Wake vLLM, and stream the policy's weights into it one tensor at a time."""
        self.sleep()
        self.settings = settings
        if self.can_sleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc(
            "reload_weights", kwargs={"weights_iterator": self._weights(policy)}
        )
        if self.can_sleep:
            torch.cuda.empty_cache()
            self.llm.wake_up()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM has kept prompts that the old weights read.")
        self.awake = True

    def generate(self, queue: deque[Job]) -> Iterator[tuple[Job, list[Completion]]]:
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
                    engine.add_request(name, prompt, self._sampling_params(seed))
            for result in engine.step():
                job, index = running.pop(result.request_id)
                done[job][index] = self._completion(result.outputs[0])
                if len(done[job]) == len(job.seeds):
                    yield job, [each for _, each in sorted(done.pop(job).items())]

    def sleep(self) -> Metrics:
        if self.awake and self.can_sleep:
            self.llm.sleep(level=2)  # the weights are about to change, so they are not kept
        self.awake = False
        return {}

    def _weights(self, policy: Policy) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in policy.weights(policy.hardware.dtype):
            yield name, weight
            if self.untie_head and name.endswith("embed_tokens.weight"):
                yield "lm_head.weight", weight

    def _sampling_params(self, seed: int) -> Any:
        settings = self.settings
        return self.vllm.SamplingParams(
            seed=seed >> 1,
            max_tokens=settings.params.max_new_tokens,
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
