"""The tuner: it checks and times the candidates that selection hands it, and stores what it finds."""

from tokenspeed_kernel.tuning.session import Tuned, tune
from tokenspeed_kernel.tuning.tuner import TUNER, DeviceTuner

__all__ = ["TUNER", "DeviceTuner", "Tuned", "tune"]
