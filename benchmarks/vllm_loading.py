"""Have vLLM build models and load their weights, as it would on one GPU of a generation. vllm_check.py calls this.

    echo '["out/export", "--linear-backend", "humming"]' | python benchmarks/vllm_loading.py 90

Each line of the input has the arguments of `vllm serve`. Each gets a line of JSON: the kernels that were chosen, or the
error. vLLM's own Python parses the config, checks the fused layers, chooses the kernels and loads every tensor, into
host memory. What needs a GPU is replaced by a stand-in, so no kernel runs, and weights are not repacked for one.
"""

import json
import multiprocessing
import operator
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from enum import Enum
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors import safe_open
from transformers.utils import is_torchvision_available

CAPABILITY = int(sys.argv[1])
COMPILED = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn", "cuda", "flashinfer")
COMPILED += ("flashinfer_cubin", "cutlass", "quack", "xgrammar", "torchvision", "vllm.third_party.deep_gemm")
# What the wheel's compiled operators answer: the least capability that has each.
SUPPORTED_FROM = {"cutlass_scaled_mm_supports_fp8": 89, "cutlass_scaled_mm_supports_block_fp8": 90}
SUPPORTED_FROM |= {"cutlass_group_gemm_supported": 90, "cutlass_scaled_mm_supports_fp4": 100}
SUPPORTED_FROM |= {"mxfp4_experts_quant_supported": 100}
LOAD_ONLY = ["--enforce-eager", "--language-model-only"]
OPTIONAL = re.compile(r"\.([qkv]|prob)_(scale|zero_point)$|g_idx|sort_indices|w_zp")  # vLLM has defaults for these


class StandIns(MetaPathFinder, Loader):
    """Makes the packages that only import beside a GPU seem installed."""

    def find_spec(self, name, path=None, target=None):
        return (
            ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(tuple(f"{n}." for n in COMPILED)) else None
        )

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def pretend_to_have_a_gpu():
    is_torchvision_available()  # transformers remembers the answer, and so is not misled by the stand-in
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}  # Triton then needs no driver
    sys.meta_path.insert(0, StandIns())
    source = "".join(file.read_text() for file in Path(find_spec("vllm").origin).parent.rglob("*.py"))
    for name in set(
        re.findall(r"(?:ops\._C\.|\b_C::)([a-z]+_\w+(?:\.out\b)?)", source)
    ):  # layers look their operators up as they are built
        torch.library.define(f"_C::{name}", "(int capability) -> bool")
    for name, least in SUPPORTED_FROM.items():
        torch.library.impl(f"_C::{name}", "CompositeExplicitAutograd", partial(operator.le, least))

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Platform(CudaPlatformBase):
        device_type, dist_backend = "cpu", "gloo"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(CAPABILITY, 10)))
        get_device_name = classmethod(lambda cls, device_id=0: f"NVIDIA SM{CAPABILITY}")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)

    vllm.platforms.current_platform = Platform()
    import humming
    from vllm.v1.attention.backends import flashinfer

    # These two would ask the driver.
    humming.device.current_device._value = MagicMock(sm_version=CAPABILITY)
    flashinfer._get_multi_ctas_kv_counter_buffer = MagicMock()


def load(arguments):
    """Return the loaded model, and the names of the parameters that no tensor of the files reached."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with tempfile.TemporaryDirectory() as folder:
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loaded = model.load_weights(loader.get_all_weights(config.model_config, model))
    missing = [name for name, _ in model.named_parameters() if name not in loaded and not OPTIONAL.search(name)]
    files = Path(config.model_config.model).glob("*.safetensors")
    has_input_scales = any("input_" in key and "scale" in key for file in files for key in safe_open(file, "pt").keys())  # noqa: SIM118
    return model, [name for name in missing if has_input_scales or not re.search("input_(global_)?scale", name)]


def kernels(model):
    """Name the kernels that the quantized layers have chosen: those of the experts, and the others."""
    found = defaultdict(set)
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if method is not None and "Unquantized" not in type(method).__name__:
            kind = "experts" if "MoE" in type(method).__name__ else "layers"
            for value in vars(method).values():
                name = (
                    value.name
                    if isinstance(value, Enum) and "Backend" in type(value).__name__
                    else type(value).__name__
                )
                if name.isupper() or name.endswith("Kernel"):
                    found[kind].add(name.removesuffix("Kernel").removesuffix("Linear"))
    return {kind: sorted(names) for kind, names in found.items()}


def report(arguments):
    """Return the outcome, and the modules of vLLM that it took."""
    try:
        model, missing = load(arguments)
        outcome = {"error": f"{missing[0]} is not loaded"} if missing else kernels(model)
    except Exception as error:
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    return outcome, [name for name in sys.modules if name.startswith("vllm.")]


def main():
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    pretend_to_have_a_gpu()
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    forking = multiprocessing.get_context("fork")  # vLLM keeps a model's settings in globals
    for folder, *flags in map(json.loads, sys.stdin.readlines()):
        # vLLM would inspect the class in a new process, which has no stand-ins.
        config = json.loads(Path(folder, "config.json").read_text())
        [name] = config["architectures"]
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        if CAPABILITY >= 100 and "kv_lora_rank" in config:  # the usual kernel takes GPU memory as it is built
            flags += ["--attention-backend", "TRITON_MLA"]
        parsed = parser.parse_args([*LOAD_ONLY, "--model", folder, *flags])
        with ProcessPoolExecutor(1, forking) as process:
            outcome, modules = process.submit(report, EngineArgs.from_cli_args(parsed)).result()
        print(json.dumps(outcome), file=output, flush=True)
        for module in reversed(modules):  # so that the next process starts with them
            import_module(module)


if __name__ == "__main__":
    main()
