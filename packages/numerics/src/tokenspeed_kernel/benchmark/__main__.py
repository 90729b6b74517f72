from tokenspeed_kernel.benchmark.cli import main
from tokenspeed_kernel.cli.output import exit_status

if __name__ == "__main__":
    raise SystemExit(exit_status("python -m tokenspeed_kernel.benchmark", main))
