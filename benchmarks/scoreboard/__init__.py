"""The public ops, timed beside the fastest public kernels. docs/performance.md describes it."""
