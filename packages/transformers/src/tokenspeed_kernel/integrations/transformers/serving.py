"""transformers' own OpenAI-compatible server, with its model optimized."""

from __future__ import annotations

import os
import sys
from typing import Any
from unittest import mock

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.loading import preferring_ours
from tokenspeed_kernel.integrations.transformers.optimization import optimize, report

# The class that loads models. The server has no hook for a loaded model, so it is given a subclass.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"


class OptimizingLoader(getattr(model_manager, _LOADER)):  # type: ignore[misc]
    """Newer servers pickle it by this name, for the process that holds the model."""

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        with preferring_ours():
            model = optimize(super()._load_model(*args, **kwargs))
        print(report(model), file=sys.stderr, flush=True)
        return model


def serve(model: str, *, device: str, host: str = "localhost", port: int = 8000, **options: Any) -> None:
    """Serves this model alone, until the process is interrupted. `options` are those of `transformers serve`."""
    if model.startswith(("/", ".")) and not os.path.isdir(model):
        raise FileNotFoundError(f"the model's folder {model} does not exist")
    server = Serve.__new__(Serve)  # Its constructor is what runs it.
    try:
        with mock.patch.object(model_manager, _LOADER, OptimizingLoader):
            Serve.__init__(server, force_model=model, device=device, host=host, port=port, **options)
    except RuntimeError as error:  # Newer servers load in another process, and pass its error on as text.
        kind, _, cause = str(error).partition(": ")
        if kind not in ("OSError", "ValueError"):
            raise
        raise ValueError(f"cannot load {model}: {cause}") from error
    finally:
        internals.stop_workers(server)
