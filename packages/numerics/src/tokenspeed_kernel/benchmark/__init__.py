"""Timing of kernels: the runner, its reports and its results file. Import from the submodules."""
