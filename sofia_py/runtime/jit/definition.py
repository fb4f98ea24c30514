"""The definition of a kernel: its Python function, argument types and cache key."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, ClassVar, cast

import numpy as np


class KernelDefinition:
    """The signature of a kernel, read from its annotations. `array_parameters` holds (position, dtype, rank)."""

    instances: ClassVar[list[KernelDefinition]] = []  # The kernels of all the modules imported so far.

    def __init__(self, function: Any, fastmath: bool) -> None:
        update_wrapper(cast(Any, self), function)
        self.function, self.fastmath = function, fastmath
        self.parameter_types = [hint for name, hint in function.__annotations__.items() if name != "return"]
        self.return_type = function.__annotations__["return"]
        self.array_parameters = [
            (position, np.dtype(hint.__metadata__[0]), hint.__metadata__[1])
            for position, hint in enumerate(self.parameter_types)
            if hint not in (int, bool, float)
        ]
        self.native_function: Callable[..., Any] | None = None  # The machine code, once it is loaded.
        self.instances.append(self)

    @cached_property
    def cache_key(self) -> str:
        from sofia_py.runtime.jit.cache import compute_kernel_digest

        digest = compute_kernel_digest(self.function, self.fastmath, self.parameter_types, self.return_type)
        return f"{self.function.__name__}-{digest}"
