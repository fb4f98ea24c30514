"""The command-line tools, one module each. Only this package imports click, prints or exits.

Tools import the other packages inside their function, so that `--help` and usage errors do not wait for NumPy.
"""

import _signal  # Built in, whereas `signal` takes milliseconds to import.
import gc

try:
    # Until a tool starts there is nothing to clean up, so SIGINT may terminate it without a traceback.
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    gc.set_threshold(50_000, 50)  # Imports make many objects and no garbage.
except ValueError:  # Not the main thread: a Dask worker is loading one of a tool's functions.
    pass
