"""The Modelfile beside a GGUF file: the template, the default system prompt, the stop tokens and the sampling.

Where the model reasons, `think: true` is its default mode, and no level of effort is passed on. Where a template's
tools are not plain JSON, as in Llama 3, Qwen3.5 and gpt-oss, Ollama refuses a request with tools. How it finds calls
and reasoning in an answer was only read in its source.

No Modelfile can change these habits of Ollama's:

- It joins neighbouring messages of one role.
- It sorts a tool's parameters and a call's arguments by name, and drops the parts of a schema that it does not know.
- Its sliding window in Gemma 3 and gpt-oss is one token too wide.
- In Qwen3.5 it gives other tokens to words with combining marks, as in Hindi or Thai.
"""

import json
import re
import shlex
from typing import Any

from gguf import MODEL_ARCH as Arch

from .coded_model import CodedModel
from .gguf_families import ARCHITECTURES
from .gguf_reading import Reading, reading_of
from .older_keys import period_of_full_attention, ropes_of
from .ollama_prompts import CannotFollow, find_prompts
from .ollama_template import go_template

# Ollama has its own code for these families. It splits text as their published tokenizers do, whatever the file says.
_OWN_SPLITTING = {arch: ["qwen2"] for arch in (Arch.QWEN3, Arch.QWEN3MOE)}
_OWN_SPLITTING |= {arch: ["qwen2", "qwen35"] for arch in (Arch.QWEN35, Arch.QWEN35MOE)}
_OWN_SPLITTING |= {Arch.GPT_OSS: ["gpt-4o"], Arch.LFM2: ["llama-bpe"], Arch.GEMMA3: ["gpt-2", "llama"]}
_STRETCHED_GEMMAS = (34, 48, 62)  # blocks


def modelfile(model: CodedModel) -> tuple[str | None, list[str]]:
    """Return the Modelfile, or None if Ollama would not run the model as it was trained; and what to warn of."""
    try:
        lines, warnings = _prompt_lines(model)
    except CannotFollow as why:
        return None, [f"Ollama cannot run this model as it was trained, so there is no Modelfile: {why}."]
    for token in model.tokenizer.convert_ids_to_tokens(model.source.stop_tokens):
        # Ollama looks for these in the text. It stops at the first stop token in any case.
        if token in model.tokenizer.get_added_vocab() and token.isprintable() and '"' not in token:
            lines.append(f'PARAMETER stop "{token}"')
    if reading_of(model.tokenizer, model.chat_template).rule == "qwen35":  # it has Qwen2's rule for that too
        warnings.append("Ollama gives other tokens to words with combining marks, as in Hindi or Thai.")
    lines += [f"PARAMETER {name} {json.dumps(value)}" for name, value in model.sampling().items()]
    return "\n".join(["FROM ./model.gguf", *lines]) + "\n", warnings


def _check_own_code(config: Any, reading: Reading) -> None:
    """Raise CannotFollow where Ollama's own code for a family takes for granted what is not so in this model."""
    arch = ARCHITECTURES[config.model_type]
    if arch not in _OWN_SPLITTING:
        return
    if (reading.rule or "llama") not in _OWN_SPLITTING[arch] or reading.adds_space or reading.strips_after_special:
        raise CannotFollow("it would split text as this family's published tokenizer does, and this one differs")
    rope = ropes_of(config)[0]
    if rope["rope_type"] == "yarn" and arch != Arch.GPT_OSS:
        raise CannotFollow("it leaves out YaRN's attention factor in this family")
    if arch == Arch.GEMMA3 and period_of_full_attention(config) != 6:
        raise CannotFollow("it gives every sixth block full attention")
    if arch == Arch.GEMMA3 and config.num_hidden_layers in _STRETCHED_GEMMAS and rope.get("factor") != 8:
        raise CannotFollow("it stretches the RoPE of a Gemma 3 of this depth 8 times")


def _prompt_lines(model: CodedModel) -> tuple[list[str], list[str]]:
    reading = reading_of(model.tokenizer, model.chat_template)
    _check_own_code(model.config.get_text_config(), reading)
    if not reading.template:
        return ['TEMPLATE "{{ .Prompt }}"'], []

    prompts = find_prompts(model.tokenizer, reading.template)
    for cell, joint in prompts.joints.items():
        if cell.before == "start" and reading.adds_bos:  # Ollama then adds it to every prompt
            prompts.joints[cell] = joint.removeprefix(model.tokenizer.bos_token)
    source = str(reading.template)
    lines = [f'TEMPLATE """{go_template(prompts, thinks="</think>" in source)}"""']
    if prompts.default_system:
        lines.append(f'SYSTEM """{prompts.default_system}"""')
    if re.search(r"\btools\b", source) and not prompts.has(has_tools=True):
        return lines, ["Ollama is given no tools, since its templates cannot write them as this model's does."]
    return lines, []


def commands(model: CodedModel, folder: str) -> list[str]:
    """Return Ollama's command, if there is one. A model replaces any of the same name, so each has its own."""
    if not modelfile(model)[0]:
        return []
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", f"{model.public_name} {model.plan.quant_cfg or ''}".lower())
    name = f"{'-'.join(words)[:60].strip('-.') or 'model'}-{model.checksum:08x}"
    commands = f"ollama create {name} && ollama run {name}"
    in_folder = commands if folder == "." else f"(cd {shlex.quote(folder)} && {commands})"
    return ["# or, while `ollama serve` is running:", in_folder]
