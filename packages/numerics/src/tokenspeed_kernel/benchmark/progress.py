from tokenspeed_kernel.benchmark.console import progress as progress
