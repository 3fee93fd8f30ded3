"""Python imports this as it starts. It applies null_gpu's patches once torch is imported, and not before."""

import importlib.machinery
import sys

_PATCHES = {
    "torch": "patch_torch",
    "safetensors.torch": "patch_safetensors",
    "torch.distributed.checkpoint": "patch_checkpoints",
}


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in _PATCHES or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            getattr(__import__("null_gpu"), _PATCHES[name])(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _AfterImport())
