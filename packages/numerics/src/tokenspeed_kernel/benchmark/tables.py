from tokenspeed_kernel.benchmark.console import format_table as format_table
