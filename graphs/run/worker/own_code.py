"""The user's own modules go to a worker by value.

A fresh import would lose what the program has set in them, and would read files that may have changed.
"""

import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle

_LIBRARIES = {"tokenloom", "datasets", "fsspec", "gcsfs", "huggingface_hub", "numpy", "PIL", "pyarrow", "pydantic"}
_LIBRARIES |= {"s3fs", "tokenizers", "torch", "torchdata", "torchvision", "transformers"}
"""They are not the user's own, even where they are installed from a clone."""
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(cloudpickle.__file__)) + os.sep)


def own_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in list(sys.modules.items()) if _is_own(name, module)}


def _is_own(name: str, module: Any) -> bool:
    if type(module) is not ModuleType or name.partition(".")[0] in _LIBRARIES or vars(module).get("__name__") != name:
        return False
    file = str(vars(module).get("__file__"))
    return file.endswith(".py") and not file.startswith(_INSTALLED) and "-packages/" not in file


@contextmanager
def by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    before = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in before:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@dataclass
class ImportWatch:
    """An entry of `sys.meta_path`. It does not raise, since the importer may catch that and go on without."""

    names: Container[str]
    on_import: Callable[[Exception], object]

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.names:
            self.on_import(ImportError(f"a function imports your module {name} as it runs. Import it at the top"))
