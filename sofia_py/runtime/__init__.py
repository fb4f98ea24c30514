"""Infrastructure for all packages: JIT compilation, memory, threads, logging and errors."""
