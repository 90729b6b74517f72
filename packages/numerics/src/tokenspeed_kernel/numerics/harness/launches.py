from tokenspeed_kernel.numerics.harness.check import launch_cases as launch_cases
