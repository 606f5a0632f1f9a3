"""Telling PyTorch of the backend, without being the one to import PyTorch."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "weftlink"
DISTRIBUTED = "torch.distributed"


def _create(description: object, options: object) -> object:
    from .torch._start import create_group

    return create_group(description)


def register() -> None:
    """PyTorch calls this by itself, where it has an entry point for backends."""
    distributed = sys.modules[DISTRIBUTED]
    if distributed.is_available():
        distributed.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


class _AfterImport:
    """A finder that leaves the finding to the others, and registers once their module has run."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != DISTRIBUTED or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                if module.__name__ == DISTRIBUTED:
                    register()

            loader.exec_module = run_and_register
        return spec


def register_when_imported() -> None:
    if DISTRIBUTED in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _AfterImport())
