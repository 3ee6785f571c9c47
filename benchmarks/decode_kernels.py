"""Count the kernels of a compiled decoding layer as a GPU would run it. It needs no GPU.

Inductor traces the sampler's layer and fuses it by the rules of its Triton backend. The count is
taken there, before any code is built.
"""

import argparse
import logging
import tempfile
from unittest.mock import patch

import torch
from families import FAMILIES, SHAPE
from random_model import save_tokenizer
from torch._inductor import config
from torch._inductor.ir import MultiOutput
from torch._inductor.scheduler import NopKernelSchedulerNode
from transformers import AutoConfig, AutoModelForCausalLM

from outrider.config.sampling import SamplingParams
from outrider.inference.model_runner import ModelRunner
from outrider.models.hardware import Hardware
from outrider.models.policy import Policy
from outrider.models.source import inspect_model

ATTENTION_KERNELS = 3
"""`triton_attention` stores the new token, attends in parts, and combines the parts."""


def kernels_of_a_layer(family: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        shape = AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | {"num_hidden_layers": 1})
        AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
        save_tokenizer(folder, shape.vocab_size)
        hardware = Hardware(torch.device("cpu"), torch.bfloat16)
        policy = Policy.load(inspect_model(folder), hardware, fast=True, train=True)
    layers = []

    def count(nodes):
        kernels = []
        for node in nodes:
            if isinstance(node, NopKernelSchedulerNode) or isinstance(node.node, MultiOutput):
                continue  # these only name memory
            if node.is_extern():
                name = node.node.python_kernel_name
                kernels.extend(["attention"] * ATTENTION_KERNELS if "attend" in name else [name])
            else:
                kernels.append("fused")
        layers.append(kernels)
        raise InterruptedError

    policy.compiler.enabled = True
    as_on_a_gpu = {"cpu_backend": "triton", "_post_fusion_custom_pass": count}
    with (
        config.patch(as_on_a_gpu | {"force_disable_caches": True}),
        patch("outrider.inference.weights.can_pack", return_value=False),
    ):
        ModelRunner(policy, 8, 8).compile(SamplingParams())
    (kernels,) = layers
    return kernels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["llama", "qwen2", "qwen3", "gemma3_text"])
    logging.getLogger("outrider.models.compiler").disabled = True  # it reports the interruption
    for family in parser.parse_args().families:
        found = kernels_of_a_layer(family)
        print(f"{family}: {len(found)} kernels: {', '.join(found)}")
