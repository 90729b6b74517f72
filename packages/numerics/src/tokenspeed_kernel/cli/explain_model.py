"""`tskernel explain --model`: each call of a model with its kernel, and the modules that no op covers."""

from __future__ import annotations

import argparse
import itertools

import attrs

from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.benchmark.report import grouped
from tokenspeed_kernel.cli.options import chosen_platform, platform_label
from tokenspeed_kernel.cli.output import Outcome, counted, split_shapes, wrap
from tokenspeed_kernel.cli.workloads import chosen_model, engine_workloads
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.selection import Explanation
from tokenspeed_kernel.selection.files import plain
from tokenspeed_kernel.workloads.model import Gap

Decided = tuple[Workload, Explanation]
_TITLES = {"decode": "Decode, at batch {}:", "prefill": "Prefill, at length {}:"}


def explain_model(args: argparse.Namespace) -> Outcome:
    platform, model = chosen_platform(args), chosen_model(args, mention_gaps=False)
    request = {"platform": platform, "objective": args.objective, "solution": args.solution}
    decided = [
        (call, explain_call(call.definition, call.signature, call.shape, **request))
        for call in engine_workloads(args, model) or []
    ]
    about = f"{model.name} ({model.architecture}), {counted(len(model.layers), 'layer')}, tp={model.tp}"
    blocks = [f"{wrap(f'Model: {about}')}\nPlatform: {platform_label(args)}"]
    for phase in grouped(decided, lambda pair: pair[0].usage.phase):
        if args.verbose:
            blocks += [wrap(f"{_title(call)} {call.case.label}\n{decision}", hanging=6) for call, decision in phase]
        else:
            blocks.append("\n".join([_heading(phase), *map(_entry, _across_sizes(phase))]))
    if model.gaps:
        blocks.append("\n".join(["Not covered:", *map(_gap, model.gaps)]))

    data = {
        "model": model.name,
        "architecture": model.architecture,
        "tp": model.tp,
        "calls": list(itertools.starmap(_record, decided)),
        "not_covered": [attrs.asdict(gap) for gap in model.gaps],
    }
    misses = sum(decision.selected is None for _, decision in decided)
    failure = f"no kernel fits {misses} of {counted(len(decided), 'call')}" if misses else None
    return Outcome("\n\n".join(blocks), data, failure)


def _heading(phase: list[Decided]) -> str:
    sizes = dict.fromkeys(str(call.usage.batch) for call, _ in phase)
    return _TITLES[phase[0][0].usage.phase].format(", ".join(sizes))


def _across_sizes(phase: list[Decided]) -> list[list[Decided]]:
    """The same call at each size of step. Every step lists its calls in the same order."""
    steps = grouped(phase, lambda pair: pair[0].usage.batch)
    return [list(same) for same in zip(*steps, strict=True)]


def _title(call: Workload) -> str:
    op = call.definition
    return f"{call.usage.part} (x{call.usage.calls}): {op.name} {op.format_name(call.signature)}"


def _entry(same: list[Decided]) -> str:
    _, fixed = split_shapes([call.shape for call, _ in same])
    lines = [wrap(f"{_title(same[0][0])} {fixed}", 2, hanging=6)]
    for kernel, group in itertools.groupby(same, lambda pair: _kernel(pair[1])):
        first, *rest = (str(call.usage.batch) for call, _ in group)
        lines.append(wrap(f"{' to '.join([first, *rest[-1:]])} -> {kernel}", 4))
    return "\n".join(lines)


def _kernel(decision: Explanation) -> str:
    return decision.selected or ": ".join(["no kernel", *(decision.error or "").splitlines()[:1]])


def _gap(gap: Gap) -> str:
    return wrap(f"{gap.module}{f' (x{gap.layers})' if gap.layers else ''}: {gap.reason}", 2, hanging=4)


def _record(call: Workload, decision: Explanation) -> dict[str, object]:
    about = {"format": call.definition.format_name(call.signature), "shape": plain(call.shape)}
    return {**attrs.asdict(call.usage), **decision.to_dict(), **about}
