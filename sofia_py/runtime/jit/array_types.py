"""Annotations for C-contiguous arrays. Kernels and model files take their element type and rank from these."""

from typing import Annotated, Any

import numpy as np

Array = np.ndarray[Any, Any]

Bytes = Annotated[Array, np.uint8, 1]
Floats = Annotated[Array, np.float32, 1]
FloatMatrix = Annotated[Array, np.float32, 2]
Doubles = Annotated[Array, np.float64, 1]
DoubleMatrix = Annotated[Array, np.float64, 2]
Ints = Annotated[Array, np.int64, 1]
IntMatrix = Annotated[Array, np.int64, 2]
Int32Matrix = Annotated[Array, np.int32, 2]
Shorts = Annotated[Array, np.int16, 1]
ShortMatrix = Annotated[Array, np.int16, 2]
Indices = Annotated[Array, np.uint32, 1]
IndexMatrix = Annotated[Array, np.uint32, 2]
UInt64s = Annotated[Array, np.uint64, 1]

# Casts for use inside kernels, where numba would otherwise widen to 64 bits or test an index's sign.
f32: Any = np.float32
f64: Any = np.float64
i16: Any = np.int16
i32: Any = np.int32
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64
