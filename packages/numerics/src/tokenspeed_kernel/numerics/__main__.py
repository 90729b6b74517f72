from tokenspeed_kernel.cli.output import exit_status
from tokenspeed_kernel.numerics.cli import main

if __name__ == "__main__":
    raise SystemExit(exit_status("python -m tokenspeed_kernel.numerics", main))
