"""Imported once by the process that test runs fork from, so that they need not each do this."""

import gc
import sys

import compressed_tensors.compressors  # noqa: F401
import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import common._with_torch  # noqa: F401

get_checkpoint_conversion_mapping("llama")
sys.modules["matplotlib"] = None  # drawing would add minutes to the tests, so only runs under torchrun itself do it
gc.freeze()
