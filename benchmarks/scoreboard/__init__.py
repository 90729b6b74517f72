"""The public ops, timed beside the fastest public kernels. docs/benchmarking.md describes it."""
