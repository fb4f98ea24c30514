"""Compilation of kernels through numba's public API, for when object code cannot be generated or linked."""

from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numba.extending
import numpy as np

from sofia_py.runtime.jit.cache import find_callees


def jit_with_callees(function: Any, jit: Callable[[Any], Any], jit_callee: Callable[[Any], Any]) -> Any:
    """Return `jit` of a copy of `function` in which each callee is replaced by `jit_callee(callee)`."""
    if getattr(function, "role", None) == "intrinsic":
        return numba.extending.intrinsic(function)
    namespace = function.__globals__ | {name: jit_callee(callee) for name, callee in find_callees(function).items()}
    return jit(FunctionType(function.__code__, namespace, argdefs=function.__defaults__))


@cache
def _create_dispatcher(function: Any, fastmath: bool, is_helper: bool) -> Any:
    njit: Any = numba.njit
    jit = njit(error_model="numpy", fastmath=fastmath, nogil=True, forceinline=is_helper)
    return jit_with_callees(function, jit, lambda callee: _create_dispatcher(callee, fastmath, True))


def _view_as_writable(array: Any) -> Any:
    """Return a writable view: object code ignores the read-only flag, but numba would treat it as another type."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def compile_with_numba(kernel: Any) -> Callable[..., Any]:
    """Return a function that runs `kernel` as an ordinary numba function, compiled on its first call."""
    dispatcher = _create_dispatcher(kernel.function, kernel.fastmath, False)
    scalar_converters = {int: int, bool: int, float: float}
    converters: list[Any] = [scalar_converters.get(hint, _view_as_writable) for hint in kernel.parameter_types]
    return lambda *arguments: dispatcher(*(convert(value) for convert, value in zip(converters, arguments)))
