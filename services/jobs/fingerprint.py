"""A digest of what callables do, which is the same whenever the same script or notebook runs.

A pickle will not serve: it holds the names of a kernel's cells, line numbers, random ids of classes, and sets
in the order of their hashes. This walk reaches all that cloudpickle stores, and leaves those out.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from paceline.workers.runtime.pickled import reduce_cached

_ATOMS = (type(None), type(...), bool, int, float, complex, str)
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


def importable_name(value: Any) -> tuple[str, str] | None:
    """Returns the module and the name by which another process finds this very function or class."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if module in sys.modules and module != "__main__":
        with suppress(AttributeError):
            if reduce(getattr, name.split("."), sys.modules[module]) is value:
                return module, name
    return None


class Fingerprint:
    def __init__(self, value: Any) -> None:
        self.modules: set[str] = set()  # that it imports or refers to
        self.files: set[str] = set()  # that its code was compiled from
        # Each value is kept, as the id of one that is freed would be given to another.
        self._known: dict[int, tuple[str, Any]] = {}
        self._depth = 0
        self.digest = self._of(value)

    def _of(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if id(value) not in self._known:
            self._known[id(value)] = f"<cycle to {self._depth}>", value
            self._depth += 1
            text = repr([type(value).__name__, *map(self._of, self._parts(value))])
            self._depth -= 1
            self._known[id(value)] = xxhash.xxh3_128_hexdigest(text.encode()), value
        return self._known[id(value)][0]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(map(self._of, value))
        if isinstance(value, CodeType):
            return self._parts_of_code(value)
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, type | FunctionType):
            if name := importable_name(value):
                self.modules.add(name[0])
                return list(name)
            return _parts_of_class(value) if isinstance(value, type) else _parts_of_function(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # Its pickle names its storage by the address.
            content = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            return [str(value.dtype), tuple(value.shape), content]
        return self._parts_of_instance(value)

    def _parts_of_code(self, code: CodeType) -> list[Any]:
        self.files.add(code.co_filename)
        self.modules.update(_imports_of(code))
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        flags = code.co_flags & ~inspect.CO_NESTED
        return [code.co_code, code.co_exceptiontable, code.co_consts, names, counts, flags]

    def _parts_of_instance(self, value: Any) -> list[Any]:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce_cached(value) or (reducer(value) if reducer else value.__reduce_ex__(4))
        if isinstance(reduced, str):  # It is pickled by its name, as a cached function of a module is.
            if (module := getattr(value, "__module__", None) or "builtins") == "__main__":
                raise TypeError(f"only this program knows '{reduced}'")
            self.modules.add(module)
            return [module, reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _parts_of_function(function: FunctionType) -> list[Any]:
    names = sorted(set(_globals_of(function.__code__)) & function.__globals__.keys())
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            closure.append(cell.cell_contents)
    return [
        function.__code__,
        {name: function.__globals__[name] for name in names},
        closure,
        function.__defaults__,
        function.__kwdefaults__,
        function.__annotations__,
        function.__doc__,  # A tool's is shown to the model.
        vars(function),
    ]


def _parts_of_class(kind: type) -> list[Any]:
    """What libraries derive from a class, such as pydantic's schemas, holds addresses and adds nothing."""
    own = {
        name: value
        for name, value in sorted(vars(kind).items())
        if isinstance(value, FunctionType | staticmethod | classmethod)
        or not name.startswith(("__", "_abc_"))
    }
    defaults = [field.default for field in vars(kind).get("__pydantic_fields__", {}).values()]
    return [kind.__name__, kind.__bases__, inspect.get_annotations(kind), defaults, own]


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in _GLOBAL_OPERATIONS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)


def _imports_of(code: CodeType) -> Iterator[str]:
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield (module := instruction.argval)
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
