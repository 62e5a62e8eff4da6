"""The user's own modules go to a worker by value.

A fresh import would lose what the program has set in them, and would read files that may have changed.
"""

import dis
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

_LIBRARIES = {"tokenloom", "datasets", "fsspec", "gcsfs", "huggingface_hub", "numpy", "PIL", "pyarrow", "pydantic"}
_LIBRARIES |= {"s3fs", "tokenizers", "torch", "torchdata", "torchvision", "transformers"}
"""They are not the user's own, even where they are installed from a clone."""
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(cloudpickle.__file__)) + os.sep)
_DUNDERS = ("__name__", "__package__", "__path__", "__file__")
_LOOKUPS = {"globals", "eval", "exec", "modules", "display", "get_ipython"}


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


@dataclass(eq=False)
class _Call:
    """Its result takes its place when it is unpickled."""

    function: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, (self.argument,)


class ModuleCopy:
    """Makes a module's copy and the globals of its functions' copies one namespace. cloudpickle makes two."""

    def __init__(self, module: ModuleType) -> None:
        self._names = vars(module)
        self._blank = _Call(_module_with, {name: self._names[name] for name in _DUNDERS if name in self._names})
        self.namespace = _Call(vars, self._blank)

    def whole(self) -> tuple[Any, ...]:
        names = {name: value for name, value in self._names.items() if name != "__builtins__"}
        return _itself, (self._blank,), names


def _module_with(names: dict[str, Any]) -> ModuleType:
    module = ModuleType(names["__name__"])
    vars(module).update(names)
    return module


def _itself(value: Any) -> Any:
    return value


def check_lookups(function: FunctionType) -> None:
    """A copy has only the variables that the function's code names."""
    codes = [function.__code__]
    for code in codes:
        codes += [one for one in code.co_consts if isinstance(one, type(code))]
        if _LOOKUPS.isdisjoint(code.co_names):
            continue
        steps = [*dis.get_instructions(code)]
        used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} - function.__globals__.keys()
        used |= {f"sys.{step.argval}" for before, step in pairwise(steps) if before.argval == "sys"}
        for name in sorted(used & (_LOOKUPS | {"sys.modules"})):
            raise TypeError(f"{function.__qualname__} uses {name}, which would not find this process's variables")


@dataclass
class ImportWatch:
    """An entry of `sys.meta_path`. It does not raise, since the importer may catch that and go on without."""

    names: Container[str]
    on_import: Callable[[Exception], object]

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.names:
            self.on_import(ImportError(f"a function imports your module {name} as it runs. Import it at the top"))
