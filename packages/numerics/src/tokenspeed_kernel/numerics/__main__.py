from tokenspeed_kernel.numerics.cli import run

if __name__ == "__main__":
    raise SystemExit(run())
