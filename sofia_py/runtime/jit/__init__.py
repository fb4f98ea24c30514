"""JIT compilation: the kernel decorators, array types, intrinsics and the object code cache."""
