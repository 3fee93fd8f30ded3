"""A model without weights, and where its tensors lie in files.

Names on disk and in memory differ: experts are one 3-D parameter in memory and many tensors on disk, and older files
have older names. transformers' own conversion tables translate, for the class that the model is published as. Where
transformers also has a class for the text part alone, that one is trained, and its names are the ones that users see.
"""

import copy
from collections import defaultdict
from collections.abc import Container
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..model.architecture import describe_layers, find_decoder, find_head, text_names, unique_tensors
from ..quant.plan import LayerInfo, Reader
from ..system.errors import UserError
from .hub import Access, empty_model, empty_wrapper
from .tensor_files import TensorFiles

Pieces = dict[str, list[tuple[str, Any]]]  # for a name in memory, the names on disk and the patterns that they matched


class Layout:
    def __init__(self, config: Any, access: Access) -> None:
        self.config, self.access = config, access

    @cached_property
    def skeleton(self) -> Any:
        model = empty_model(self.config, self.access)
        if find_head(model) is None:
            raise UserError(f"{type(model).__name__} has no head that predicts text. Give a decoder-only model.")
        return model

    @cached_property
    def published(self) -> Any:
        return empty_wrapper(self.config, self.access, type(self.skeleton).__name__) or self.skeleton

    def new_published(self) -> Any:
        """Build another such model, which the caller may take apart."""
        trained_class = type(self.skeleton).__name__
        return empty_wrapper(self.config, self.access, trained_class) or empty_model(self.config, self.access)

    @cached_property
    def names(self) -> dict[str, str]:
        """A map from each name in the skeleton to that in the published class, for the tensors that predict text."""
        return {name: self.published_name(name) for name in text_names(self.skeleton)}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that predict text, with a tied one only under its first name."""
        return {name: tensor for name, tensor in unique_tensors(self.skeleton)[0].items() if name in self.names}

    @cached_property
    def layer_infos(self) -> dict[str, LayerInfo]:
        return describe_layers(self.skeleton)

    @property
    def is_tied(self) -> bool:
        return find_head(self.skeleton).weight is self.skeleton.get_input_embeddings().weight

    @cached_property
    def _prefixes(self) -> dict[str, str]:
        def of(model: Any) -> list[str]:
            names = {module: name for name, module in model.named_modules()}
            return [f"{names[find(model)]}." for find in (find_decoder, find_head)]

        return dict(zip(of(self.skeleton), of(self.published), strict=True))

    def published_name(self, name: str) -> str:
        inner = next((prefix for prefix in self._prefixes if f"{name}.".startswith(prefix)), None)
        return f"{name}.".replace(inner, self._prefixes[inner], 1)[:-1] if inner else name

    def to_disk(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return a tensor under the names, and in the pieces, that `save_pretrained` would give it."""
        return self.published_to_disk(self.published_name(name), tensor)

    def published_to_disk(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        is_joined = any(part in name for part in self._joined_on_disk)  # these also load under their own names
        if is_joined or not self._conversions_to_revert:
            return {name: tensor}
        # `from_pretrained` leaves them there too. Without that, each call would search all the model's modules.
        self.published._weight_conversions = self._conversions_to_revert
        return loading.revert_weight_conversion(self.published, {name: tensor})

    @cached_property
    def _conversions_to_revert(self) -> list[Any]:
        """Those that `save_pretrained` undoes for a model that was built from its config."""
        conversions = get_model_conversion_mapping(self.published, add_legacy=False)
        return [entry for entry in conversions if not isinstance(entry, loading.PrefixChange)]

    @cached_property
    def _joined_on_disk(self) -> list[str]:
        """Parts of the names of tensors that are saved as one with others, which a tensor at a time cannot give."""
        targets = (entry.target_patterns for entry in get_model_conversion_mapping(self.published))
        return [part for each in targets if len(each) > 1 for part in each]

    def untie_if_stored_apart(self, files: TensorFiles) -> bool:
        """Untie the head if the files hold one that differs from the embedding, and return whether they do.

        transformers loads such a head, whatever the config says.
        """
        pieces, _ = self._pieces(files)
        ends = [self.names[info.parameter] for info in self.layer_infos.values() if info.kind in ("head", "embedding")]
        stored = [pieces[name][0][0] for name in ends if name in pieces]
        if not self.is_tied or len(stored) != 2 or torch.equal(*map(files.read, stored)):
            return False
        self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        for head in (find_head(self.skeleton), find_head(self.published)):
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        vars(self).pop("tensors", None)
        return True

    def _pieces(self, files: TensorFiles) -> tuple[Pieces, dict[str, Any]]:
        """Return the pieces on disk of each tensor in memory, and the converter for each pattern of names."""
        expected, conversions = self.published.state_dict(), get_model_conversion_mapping(self.published)
        renamings = [entry for entry in conversions if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, loading.WeightConverter)]
        pieces, prefix = defaultdict(list), self.published.base_model_prefix
        for key in sorted(files.names, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            pieces[name].append((key, pattern))
        return pieces, {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def reader(self, files: TensorFiles, packed: Container[str] = ()) -> tuple[Reader, list[str]]:
        """Read any of `names`, having checked that all are there. And the files' other tensors."""
        model, (pieces, by_pattern) = self.published, self._pieces(files)
        expected = model.state_dict(keep_vars=True)

        # Where each tensor comes from. A converter may split one tensor into several, and a tied one is saved once.
        origin = {name: name for name in pieces}
        for name, [(_, pattern), *_] in pieces.items():
            targets = by_pattern[pattern].target_patterns if pattern else []
            origin |= {name.replace(targets[0], target): name for target in targets[1:]}
        twins = {id(expected[name]): name for name in origin if name in expected}
        sources = {n: name if name in origin else twins.get(id(expected[name]), name) for n, name in self.names.items()}

        for ours, name in sources.items():
            if name not in origin:
                raise UserError(f"{files.folder} has no weights for {name}. Copy or download the model again, whole.")
            key, pattern = pieces[origin[name]][0]
            if pattern is None and ours not in packed and files.shapes[key] != expected[name].shape:
                problem = f"has shape {list(files.shapes[key])}, but config.json asks for {list(expected[name].shape)}."
                raise UserError(f"{key} in {files.folder} {problem} Use the config.json that belongs to these weights.")

        def read(ours: str) -> Tensor:
            name = sources[ours]
            key, pattern = (parts := pieces[origin[name]])[0]
            if pattern is None:
                return files.read(key)
            converter = copy.deepcopy(by_pattern[pattern])
            for key, pattern in parts:
                converter.add_tensor(origin[name], key, pattern, files.read(key))
            tensor = converter.convert(origin[name], model=model, config=model.config)[name]
            return tensor[0] if isinstance(tensor, list) else tensor

        used = {key for name in sources.values() for key, _ in pieces[origin[name]]}
        return read, [key for key in files.names if key not in used]
