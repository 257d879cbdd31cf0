"""Lets SGLang be imported without its kernels, which have no build for CPUs on PyPI."""

import sys
from importlib.machinery import ModuleSpec

import torch

__path__ = []
torch.cuda.synchronize = torch.cpu.synchronize  # SGLang takes a CUDA build to have a GPU.


def __getattr__(name):
    def kernel(*_, **__):
        raise NotImplementedError(f"this test has no kernel {name}")

    if name.startswith("__"):
        raise AttributeError(name)
    return kernel


class Submodules:
    @classmethod
    def find_spec(cls, name, *_):
        is_kernel = name.startswith("sgl_kernel.") and not name.endswith(".scalar_type")
        return ModuleSpec(name, cls, is_package=True) if is_kernel else None

    @staticmethod
    def create_module(_):
        return None

    @staticmethod
    def exec_module(module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules)
