"""Imported once by the process that test runs fork from, so that they need not each do this."""

import gc

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import common  # noqa: F401

get_checkpoint_conversion_mapping("llama")
gc.freeze()
