"""Object code generation for a kernel, using only numba's front end.

By default numba optimises and compiles each helper, and repeats both in every caller. Here it only emits LLVM IR, which
is linked and optimised once. This patches numba's internals, so only `compiler_process.py` imports this module.
"""

from functools import cache
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from sofia_py.runtime.jit import cpu
from sofia_py.runtime.jit.fallback import jit_with_callees

_DYNAMIC_GLOBAL_PREFIX = "numba.dynamic.globals"  # Marks variables that point to a Python object's memory.


class _UnoptimisedLibrary(JITCodeLibrary):
    """The unoptimised IR of one function, with references to the libraries of its callees."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def collect_libraries(self, visited: dict[_UnoptimisedLibrary, None]) -> dict[_UnoptimisedLibrary, None]:
        """Add this library and its transitive callees to the ordered set `visited`, and return it."""
        if self not in visited:
            visited[self] = None
            for callee in self._linking_libraries:
                callee.collect_libraries(visited)
        return visited


_context: Any = cpu_target.target_context
_context.codegen()._library_class = _UnoptimisedLibrary
type(_context).get_executable = lambda *_: [].append  # numba requires a new built-in, but never calls it.

# Cache overload resolution, which type inference repeats for each operator on every pass over every function.
_get_call_type = types.BaseFunction.get_call_type
_get_cached_call_type = cache(
    lambda function, context, argument_types: _get_call_type(function, context, argument_types, {})
)
types.BaseFunction.get_call_type = lambda function, context, argument_types, keywords: (  # type: ignore[method-assign, assignment]
    _get_call_type(function, context, argument_types, keywords)
    if keywords
    else _get_cached_call_type(function, context, tuple(argument_types))
)


@cache
def _create_dispatcher(function: Any, fastmath: bool) -> Any:
    def apply_njit(function_copy: Any) -> Any:
        njit: Any = numba.njit
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
        dispatcher = njit(error_model="numpy", fastmath=fastmath, forceinline=True, **options)(function_copy)
        # numba would compile a helper again for each constant argument; LLVM folds those anyway.
        get_template = dispatcher.get_call_template
        dispatcher.get_call_template = lambda argument_types, keywords: get_template(
            tuple(map(types.unliteral, argument_types)), keywords
        )
        return dispatcher

    return jit_with_callees(function, apply_njit, lambda callee: _create_dispatcher(callee, fastmath))


def generate_object_code(kernel: Any) -> bytes:
    """Compile `kernel` and return a position-independent object file that exports the symbol `entry`."""
    scalar_types = {int: types.int64, bool: types.int64, float: types.float64, None: types.none}
    parameter_types = [scalar_types.get(hint) for hint in kernel.parameter_types]
    for position, dtype, rank in kernel.array_parameters:
        parameter_types[position] = types.Array(numba.from_dtype(dtype), rank, "C")
    _get_cached_call_type.cache_clear()  # An overload inherits `fastmath` from the kernel that it was resolved for.
    dispatcher = _create_dispatcher(kernel.function, kernel.fastmath)
    dispatcher.compile(scalar_types[kernel.return_type](*parameter_types))
    compiled = dispatcher.overloads[tuple(parameter_types)]

    module = llvm.parse_assembly(str(_build_entry_point(compiled)))
    for library in compiled.library.collect_libraries({}):
        module.link_in(library._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name == "entry" or value.name.startswith(_DYNAMIC_GLOBAL_PREFIX)):
            value.linkage = "internal"  # LLVM then drops the functions that it has inlined.
    module.verify()

    flags = cpu.CPU_FLAGS
    if cpu.CPU_FEATURES.get("avx2"):
        flags += ",+prefer-no-gather"  # On a Xeon, vector gathers made rounding for text twice as slow.
    machine = llvm.Target.from_triple(cpu.TARGET_TRIPLE).create_target_machine(
        cpu.CPU_NAME, flags, opt=3, reloc="pic", codemodel="small"
    )
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False  # These are numba's settings.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    if any(value.name.startswith(_DYNAMIC_GLOBAL_PREFIX) for value in module.global_variables):
        raise ValueError("the code embeds a process-specific address, such as that of a large global array")
    return machine.emit_object(module)


def _build_entry_point(compiled: Any) -> Any:
    """Return an IR module with `int entry(result*, arguments...)`, which reads data and shapes from NumPy's objects."""
    context, signature = compiled.target_context, compiled.signature
    module = context.create_module("entry")
    word = ir.IntType(64)
    word_pointer = word.as_pointer()
    c_types = [word_pointer if isinstance(t, types.Array) else context.get_value_type(t) for t in signature.args]
    result_pointer = context.get_value_type(signature.return_type).as_pointer()
    entry = ir.Function(module, ir.FunctionType(ir.IntType(32), [result_pointer, *c_types]), "entry")
    builder = ir.IRBuilder(entry.append_basic_block())

    def load_slot(base: Any, index: int, value_type: Any = word) -> Any:
        """Load `base[index]` as `value_type`. A pointer cast from an integer would prevent vectorisation."""
        return builder.load(builder.bitcast(builder.gep(base, [word(index)]), value_type.as_pointer()))

    def unpack_array(value_type: Any, source: Any) -> Any:
        header = object.__basicsize__ // 8  # In NumPy's C API, data, ndim and dimensions follow this header.
        dimensions = load_slot(source, header + 2, word_pointer)
        shape = [load_slot(dimensions, axis) for axis in range(value_type.ndim)]
        strides = [word(value_type.dtype.bitwidth // 8)]
        for length in shape[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        array = context.make_array(value_type)(context, builder)
        data = load_slot(source, header, array.data.type)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    values = [unpack_array(t, v) if isinstance(t, types.Array) else v for t, v in zip(signature.args, entry.args[1:])]
    callee = context.declare_function(module, compiled.fndesc)
    status, value = context.call_conv.call_function(builder, callee, signature.return_type, signature.args, values)
    builder.store(value, entry.args[0])
    builder.ret(builder.zext(status.is_error, ir.IntType(32)))
    return module
