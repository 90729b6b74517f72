"""Attention cases at the nearest sizes that one kernel accepts."""

from typing import Any

import attrs

from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    GEOMETRY,
    MHA_DECODE,
    MHA_EXTEND,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
    OPTIONS,
    features,
    op_problem,
)
from tokenspeed_kernel.numerics.definition import Case, Runner
from tokenspeed_kernel.ops.attention.formats import ROLES
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.signature import FormatSignature

Requests = list[tuple[int, int]]
"""The numbers of queries and of keys. `mha_prefill` takes only the former, and a decode only the latter."""

# In the order of `GEOMETRY`. The first is the one that the cases share, and the next two reach every signature.
_MHA_GPU = [
    (12, 3, 128, 64),
    (4, 2, 256, 16),
    (7, 1, 80, 3),
    (3, 3, 32, 1),
    (16, 2, 64, 16),
    (71, 1, 64, 48),
    (10, 2, 100, 256),
]
_MHA_CPU = [(4, 2, 32, 4), (3, 1, 40, 1), (2, 2, 256, 48), (17, 1, 80, 3)]
_GPU_GEOMETRIES: dict[str, list[tuple[int, ...]]] = {
    **{mode: [*_MHA_GPU] for mode in (MHA_PREFILL, MHA_EXTEND, MHA_DECODE)},
    MLA_PREFILL: [
        (4, 4, 192, 128),
        (2, 2, 256, 256),
        (6, 2, 96, 64),
        (5, 1, 40, 72),
        (24, 24, 128, 128),
        (5, 1, 184, 32),
    ],
    MLA_DECODE: [(16, 512, 64, 64), (128, 512, 64, 64), (5, 96, 24, 3), (40, 256, 32, 1), (20, 512, 128, 48)],
}
_CPU_GEOMETRIES: dict[str, list[tuple[int, ...]]] = {
    **{mode: [*_MHA_CPU] for mode in (MHA_PREFILL, MHA_EXTEND, MHA_DECODE)},
    MLA_PREFILL: [(2, 2, 48, 32), (3, 1, 40, 72), (1, 1, 192, 128)],
    MLA_DECODE: [(4, 32, 16, 4), (17, 96, 24, 1), (2, 512, 64, 48)],
}
SCALES = {"q_scale": 0.6, "k_scale": 0.3, "v_scale": 1.7}
SEVERAL = 7  # queries of a decode


@attrs.frozen
class CaseBuilder:
    """Builds the cases that one kernel accepts."""

    spec: KernelSpec
    signature: FormatSignature
    on_gpu: bool

    @property
    def requests(self) -> Requests:
        """Several tiles and splits, a page and a bit, and a prompt without a prefix."""
        if self.on_gpu:
            return [(333 if self.spec.mode == MHA_PREFILL else 150, 1100), (1, 65), (37, 37)]
        return [(41 if self.spec.mode == MHA_PREFILL else 9, 70), (2, 13)]

    @property
    def few(self) -> Requests:
        """For a case that does not depend on the lengths, which an interpreter would be slow on."""
        return self.requests if self.on_gpu else [(5, 37)]

    @property
    def window(self) -> int:
        return 127 if self.on_gpu else 6

    @property
    def geometries(self) -> list[tuple[int, ...]]:
        return (_GPU_GEOMETRIES if self.on_gpu else _CPU_GEOMETRIES)[self.spec.mode]

    def takes(self, case: Case) -> bool:
        if not case.params.keys() <= {*GEOMETRY[self.spec.mode], *OPTIONS[self.spec.mode]}:
            return False
        wanted = op_problem(self.spec.mode, self.signature, case.params).traits
        return not misfits(self.spec, features=features(self.spec.mode, case.params), traits=wanted)

    def nearest(self, trait: str, wanted: Any) -> Any:
        return min(sorted(self.spec.traits.get(trait, [wanted])), key=lambda value: abs(value - wanted))

    def _shape(self, geometry: int) -> dict[str, int]:
        sizes = zip(GEOMETRY[self.spec.mode], self.geometries[geometry], strict=False)
        shape = {key: self.nearest(key, size) for key, size in sizes}
        if kv_heads := shape.get("num_kv_heads"):
            shape["num_q_heads"] = kv_heads * self.nearest("gqa_ratio", shape["num_q_heads"] // kv_heads)
        return shape

    def case(
        self,
        name: str,
        requests: Requests | None = None,
        *,
        geometry: int = 0,
        run: Runner | None = None,
        placed: dict[str, layouts.Layout] | None = None,
        sizes: dict[str, int] | None = None,
        wishes: tuple[dict[str, Any], ...] = (),
        **options: Any,
    ) -> Case:
        """A case with `options`, with the LSE if the kernel gives one, and with each of `wishes` that it grants.

        `sizes` replace those of the geometry, whether or not the kernel takes them.
        """
        mode = self.spec.mode
        q_lens, kv_lens = map(list, zip(*(requests or self.requests), strict=True))
        own: dict[str, Any] = {"q_lens": q_lens, "kv_lens": kv_lens}
        if mode == MHA_PREFILL:
            own = {"seq_lens": q_lens}
        elif mode in DECODES:
            own = {"q_len": self.nearest("q_len", 1), "kv_lens": kv_lens}
        for key, wanted in ("is_causal", True), ("qk_nope_head_dim", 128):
            if key in OPTIONS[mode] and (key != "is_causal" or mode in (MHA_EXTEND, MLA_PREFILL)):
                own[key] = self.nearest(key, wanted)
        case = Case(self._shape(geometry) | (sizes or {}), own | options, name=name, run=run, layouts=placed or {})
        for wish in ({"return_lse": True}, *wishes):
            if self.takes(wider := attrs.evolve(case, options={**case.options, **wish})):
                case = wider
        return case

    def with_every_option(
        self, name: str, requests: Requests | None = None, *more: dict[str, Any], **options: Any
    ) -> Case:
        """On slices of wider tensors, as an engine passes them."""
        wishes: tuple[dict[str, Any], ...] = (
            {"window_left": self.window},
            {"logit_cap": 6.0},
            {"sinks": "bf16"},
            *({key: scale, "tensor_scales": True} for key, scale in SCALES.items()),
            {"softmax_scale": 0.11},
            {"out": True},
            {"q_len": 3} if self.spec.mode in DECODES else {},
            *more,
        )
        return self.case(name, requests, placed=self._placed(layouts.padded), wishes=wishes, **options)

    def with_every_feature(self, name: str, requests: Requests, **options: Any) -> Case:
        """Every option, and each feature that goes with the others."""
        several = {"q_len": SEVERAL} if self.spec.mode in DECODES else {}
        wishes: tuple[dict[str, Any], ...] = (
            {"index_dtype": "int64"},
            {"head_scales": "mixed"},
            {"cache_leftpad": True},
            {"v_head_dim": self._shape(0).get("head_dim", 2) // 2},
            {"is_causal": False, "window_right": 2} | several,
            {"padding_rows": 2},
        )
        return self.with_every_option(name, requests, *wishes, **options)

    def uses_a_feature(self, case: Case) -> bool:
        return bool(features(self.spec.mode, case.params) - {"out"})

    def _placed(self, layout: layouts.Layout) -> dict[str, layouts.Layout]:
        """The op makes the table's rows and `out` contiguous, so they keep to that."""
        table = layouts.padded if layout is layouts.padded else layouts.odd_pitch
        return dict.fromkeys(ROLES[self.spec.mode], layout) | {"page_table": table, "out": layouts.framed}

    def laid_out(self, name: str, layout: layouts.Layout) -> Case:
        return self.case(name, placed=self._placed(layout), wishes=({"out": True},))

    def far(self, axis: int, *operands: str) -> Case:
        placed = dict.fromkeys(operands, layouts.far(axis))
        return self.case(f"past 2^31 in {', '.join(operands)} axis {axis}", placed=placed)
