"""What `optimize` replaced, what it left, and why."""

from __future__ import annotations

import re
from collections import defaultdict

import attrs
from torch import nn

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.adoption import advice
from tokenspeed_kernel.integrations.transformers.recognition import Recognition
from tokenspeed_kernel.integrations.transformers.replacement import form_of

_IDLE = nn.Dropout, nn.Identity, nn.ModuleDict, nn.ModuleList, nn.ParameterDict


@attrs.frozen
class Report:
    """`print` it for a summary. Modules go by their names in the model."""

    model: str
    replaced: dict[str, str]  # what each now runs as
    left: dict[str, str]  # and why; modules that only hold others are in neither
    no_fast_loop: str | None  # why `generate` can never take the fast loop with this model
    last_fallback: str | None  # why the last call of `generate` did not take it
    advice: str | None = None  # how more of it could be replaced

    def __str__(self) -> str:
        lines = [f"{self.model}: {len(self.replaced)} modules replaced, {len(self.left)} left"]
        for title, modules in ("Replaced", self.replaced), ("Left", self.left):
            groups = defaultdict(list)
            for name, text in modules.items():
                groups[text].append(name)
            lines += [f"{title}:"] * bool(groups)
            lines += [f"  {_kinds(names)} ({len(names)}): {text}" for text, names in groups.items()]
        if self.no_fast_loop is not None:
            lines.append(f"generate takes transformers' loop: {self.no_fast_loop}")
        elif self.last_fallback is not None:
            lines.append(f"The last generate took transformers' loop: {self.last_fallback}")
        else:
            lines.append("generate takes the fast loop")
        return "\n".join(filter(None, [*lines, self.advice]))


def _kinds(names: list[str]) -> str:
    """The last parts of the names, each once."""
    return ", ".join(dict.fromkeys(re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2] or "the model" for name in names))


def make_report(model: nn.Module, recognition: Recognition, last_fallback: str | None) -> Report:
    replaced, left, absorbed = {}, {}, set()
    for name, module in model.named_modules():
        if (form := form_of(module)) is not None:
            replaced[name] = form.description
            absorbed |= {internals.children(module)[child] for child in form.absorbed(module)}
        elif module in recognition.reasons:
            left[name] = recognition.reasons[module]
        elif not (module in absorbed or any(module.children()) or isinstance(module, _IDLE)):
            left[name] = "no op computes it"
    no_fast_loop = recognition.stack if isinstance(recognition.stack, str) else internals.overridden_step(model)
    return Report(type(model).__name__, replaced, left, no_fast_loop, last_fallback, advice(model))
