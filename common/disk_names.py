"""Translate between a model's tensors in memory and on disk, with transformers' own conversion tables.

The two differ: experts are one 3-D parameter in memory and many tensors on disk, and older files have older names.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from .errors import UserError
from .tensor_files import TensorFiles


def memory_reader(model: Any, files: TensorFiles, packed: set[str]) -> Callable[[str], Tensor]:
    """A function that reads any of the model's tensors by its name in memory. It checks first that all are there."""
    expected = model.state_dict(keep_vars=True)
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    pieces: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for key in sorted(files.names, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        pieces[name].append((key, pattern))

    # Where each tensor comes from. A converter may split one tensor into several, and a tied one is saved once.
    origin = {name: name for name in pieces}
    for name, [(_, pattern), *_] in pieces.items():
        targets = by_pattern[pattern].target_patterns if pattern else []
        origin |= {name.replace(targets[0], target): name for target in targets[1:]}
    twins = {id(expected[name]): name for name in origin if name in expected}

    def resolve(name: str) -> str:
        return name if name in origin else twins.get(id(expected[name]), name)

    for name, tensor in expected.items():
        if resolve(name) not in origin:
            raise UserError(f"{files.folder} has no weights for {name}. Copy or download the model again, whole.")
        key, pattern = pieces[origin[resolve(name)]][0]
        if pattern is None and name not in packed and files.shapes[key] != tensor.shape:
            raise UserError(
                f"{key} in {files.folder} has shape {list(files.shapes[key])}, but config.json asks for "
                f"{list(tensor.shape)}. Use the config.json that belongs to these weights."
            )

    def read(name: str) -> Tensor:
        name = resolve(name)
        key, pattern = pieces[origin[name]][0]
        if pattern is None:
            return files.read(key)
        converter = copy.deepcopy(by_pattern[pattern])
        for key, pattern in pieces[origin[name]]:
            converter.add_tensor(origin[name], key, pattern, files.read(key))
        tensor = converter.convert(origin[name], model=model, config=model.config)[name]
        return tensor[0] if isinstance(tensor, list) else tensor

    return read


def to_disk(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors under the names, and in the pieces, that `save_pretrained` would give them."""
    return loading.revert_weight_conversion(model, tensors)
