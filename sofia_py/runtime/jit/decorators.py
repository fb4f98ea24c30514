"""The `kernel` decorator: compile with numba once, then run from cached object code without numba.

Importing numba takes several times as long as processing a typical file. So a kernel is emitted as object code for this
CPU, which later runs link with llvmlite and call through ctypes. That code has no numba runtime, so a kernel takes only
contiguous arrays and scalars, as annotated, and must not allocate, raise or print. `NUMBA_BOUNDSCHECK=1` works as
usual.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from sofia_py.runtime.jit.definition import KernelDefinition
from sofia_py.runtime.progress import log

_C_TYPES: dict[Any, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_double}
_link_lock = threading.Lock()

compile_thread_count = 1  # The caller's thread count, which limits the number of parallel compilations.


def kernel[Function: Callable[..., Any]](*, fastmath: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that makes a function callable as machine code that runs without the GIL."""
    return lambda function: cast(Any, Kernel(function, fastmath))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a helper of kernels. It inherits its argument types and `fastmath` from the calling kernel."""
    vars(function)["role"] = "inline"
    return function


def intrinsic(function: Callable[..., Any]) -> Any:
    """Mark a function for `numba.extending.intrinsic`, which is applied only when compiling."""
    vars(function)["role"] = "intrinsic"
    return function


class Kernel(KernelDefinition):
    """A callable kernel. The first call loads its object code, compiling it on a cache miss."""

    def __call__(self, *arguments: Any) -> Any:
        return self._prepare_call(arguments)(*arguments)

    def _prepare_call(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        """Validate the arrays in `arguments` and return the native function, loading it if necessary."""
        for position, dtype, rank in self.array_parameters:
            array = arguments[position]
            if array.dtype != dtype or array.ndim != rank or not array.flags.c_contiguous:
                name = self.function.__code__.co_varnames[position]
                actual = f"{array.ndim}-D {array.dtype} with strides {array.strides}"
                raise TypeError(f"{self.function.__name__}: {name} must be contiguous {rank}-D {dtype}, got {actual}")
        if self.native_function is None:
            self.native_function = self._load_function()
        return self.native_function

    def _load_function(self) -> Callable[..., Any]:
        from sofia_py.runtime.jit.cache import read_cached_code

        try:
            if (code := read_cached_code(self.cache_key)) is None:
                from sofia_py.runtime.jit.compiler_pool import compile_kernel

                code = compile_kernel(self, compile_thread_count)
            with _link_lock:
                self.native_function = self.native_function or self.link_object_code(code)
                return self.native_function
        except Exception as error:  # A new numba or a hardened system can break object code in any way.
            from sofia_py.runtime.jit.fallback import compile_with_numba

            log.debug("%s has no object code: %s", self.function.__name__, error)
            _warn_fallback_once()
            return compile_with_numba(self)

    def link_object_code(self, code: bytes) -> Callable[..., Any]:
        """Link `code` and return a function that calls it. Raise RuntimeError on an unresolved symbol."""
        from llvmlite import binding as llvm

        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("entry")
        library = builder.link(_get_linker(), str(id(self)))
        result_type = _C_TYPES.get(self.return_type, ctypes.c_void_p)
        c_types = [_C_TYPES.get(hint, ctypes.py_object) for hint in self.parameter_types]
        entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(result_type), *c_types)(library["entry"])

        def call_kernel(*arguments: Any) -> Any:
            result = result_type()
            if entry(result, *arguments):
                raise IndexError(f"{self.function.__name__}: array index out of bounds")
            return self.return_type and result.value

        vars(call_kernel)["library"] = library  # The code is unloaded with its last reference.
        return call_kernel


@cache
def _get_linker() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM's older linker may put code and its constants gigabytes apart, and then aborts the process.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _warn_fallback_once() -> None:
    log.warning("object code is unavailable, so the numba fallback compiles kernels on every run")
