"""The tuner: it checks and times the candidates that selection hands it, and stores what it finds."""

from tokenspeed_kernel.tuning.tuner import TUNER, DeviceTuner, Tuned, tune

__all__ = ["TUNER", "DeviceTuner", "Tuned", "tune"]
