"""From the captured calls of a layer's modules to the blocks that an engine runs for it on one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import nn

from tokenspeed_kernel.integrations.transformers import attention, mlp, moe, norm
from tokenspeed_kernel.integrations.transformers.capturing import Attended, ModuleCall
from tokenspeed_kernel.integrations.transformers.moe import holds_experts
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.workloads.model import (
    Activation,
    Attention,
    Block,
    Experts,
    LatentAttention,
    Linear,
    Norm,
    Product,
    Rope,
    Router,
)
from tokenspeed_kernel.workloads.sharding import Cut, Ranks, feeds, linears_of
from tokenspeed_kernel.workloads.weights import Weights, can_join

NO_OP = "no op computes it"
_NO_ROUTER = "no op routes as it does"
_MOST_WEIGHTS = 2**38  # in one GEMM, or in one layer's experts


def is_idle(call: ModuleCall) -> bool:
    return isinstance(call.module, nn.Dropout | nn.Identity)


def _calls_experts(parent: ModuleCall) -> bool:
    return any(holds_experts(call.module) for call in parent.calls)


def checked_linear(name: str, outputs: int, inputs: int, weights: Weights, bias: bool) -> Linear:
    _check_weights(name, outputs * inputs)
    weights.check_sizes(name, outputs, inputs)
    return Linear(outputs, inputs, weights, bias)


def _check_weights(name: str, count: int) -> None:
    if count > _MOST_WEIGHTS:
        raise ValueError(f"{name} has {count:,} weights, over the limit of {_MOST_WEIGHTS:,}")


@attrs.define
class LayerBlocks:
    layer: ModuleCall
    ranks: Ranks
    format_of: Callable[[ModuleCall], Weights]
    is_checkpoint: bool  # Its layers were quantized one by one, before any were cut or joined.
    gaps: dict[str, str] = attrs.field(factory=dict, init=False)
    """What is in no block, and why."""
    _blocks: dict[ModuleCall, Block] = attrs.field(factory=dict, init=False)
    _done: set[ModuleCall] = attrs.field(factory=set, init=False)

    def blocks(self) -> tuple[Block, ...]:
        self._add_calls(self.layer, is_whole=False)
        return tuple(self._blocks.values())

    def _add_calls(self, parent: ModuleCall, is_whole: bool) -> None:
        """With `is_whole`, each rank has a copy of the module."""
        cuts = self._cuts(parent, is_whole)
        # One that only calls other modules needs no mention, and its mention holds for the small ones inside it.
        computes = parent.form or parent.attended or cuts or list(parent.module.parameters(recurse=False))
        only_calls = parent is self.layer or _calls_experts(parent) or not computes
        if isinstance(parent.form, attention.Attention) and parent.form.fusion is not None:
            self._done |= {call for call in parent.calls if call not in cuts}
        elif parent.form is None and not only_calls:
            reason = f" ({parent.reason})" if parent.reason else ""
            self.gaps[parent.name] = f"only the linear layers and RMS norms in it are covered{reason}"
        core = self._attention(parent, cuts)

        for position, call in enumerate(parent.calls):
            if core is not None and parent.attended is not None and position == parent.attended.after:
                self._blocks[parent] = core
            if call in self._done or is_idle(call):
                continue
            if call in cuts:
                self._add_product(call, parent, cuts)
            elif isinstance(call.form, norm.Norm) and call.rows:
                self._add_norm(call, call.form, parent, cuts)
            elif holds_experts(call.module):
                self._add_experts(call, parent)
            elif call in self._routers:
                self._add_router(call)
            elif call.calls:
                if not parent.attended and any(cut.axis for cut in cuts.values()) and linears_of(call):
                    self.ranks.check_is_one(call)
                self._add_calls(call, is_whole or parent.attended is not None)
            elif call.form is not None:
                self.gaps[call.name] = "it does not run once for each token"
            elif only_calls or any(weight.ndim > 1 for weight in call.module.parameters()):
                self.gaps[call.name] = call.reason or NO_OP
        if core is not None:
            self._blocks.setdefault(parent, core)

    def _cuts(self, parent: ModuleCall, is_whole: bool) -> dict[ModuleCall, Cut]:
        linears = linears_of(parent)
        routes = parent is not self.layer and _calls_experts(parent)
        if is_whole or routes or set(linears) <= set(self._routers):
            return {call: Cut.whole(call) for call in linears}
        if parent is self.layer:
            return {call: self.ranks.unknown(call) for call in linears}
        return self.ranks.cuts(parent)

    @functools.cached_property
    def _routers(self) -> list[ModuleCall]:
        """One that has no form has a row of weights for each expert, and runs beside them or alone in a module."""
        calls = list(self.layer.walk())
        counts = {len(call.module.down_proj) for call in calls if holds_experts(call.module)}
        return [call for call in calls if isinstance(call.form, moe.Router)] or [
            call
            for parent in calls
            for call in parent.calls
            if isinstance(weight := getattr(call.module, "weight", None), torch.Tensor)
            and weight.ndim == 2
            and len(weight) in counts
            and (_calls_experts(parent) or linears_of(parent) == [call])
        ]

    def _parent(self, call: ModuleCall) -> ModuleCall:
        return next(each for each in self.layer.walk() if call in each.calls)

    def _readers(self, call: ModuleCall) -> Iterator[ModuleCall]:
        return (each for each in self.layer.walk() if each.source is call.result and each is not call)

    def _add_norm(self, call: ModuleCall, form: norm.Norm, parent: ModuleCall, cuts: dict[ModuleCall, Cut]) -> None:
        rows = call.rows or 1
        if any(cut.axis for cut in cuts.values()) and self.ranks.tp > 1:
            whole = [each.result for each, cut in cuts.items() if cut.outputs == each.module.out_features]
            if rows > 1 and parent.attended and rows == parent.attended.heads.keys:
                rows = self.ranks.heads(parent.attended.heads).keys
            elif rows > 1:
                rows = self.ranks.share(f"the heads of {call.name}", rows)
            elif call.source not in (parent.source, *whole):
                self.gaps[call.name] = "it needs a sum over the ranks"
                return
        readers = list(self._readers(call))
        if any(reader.attended for reader in readers):
            part = "attention norm"
        elif any(isinstance(reader.form, mlp.GatedMLP) or holds_experts(reader.module) for reader in readers):
            part = "MLP norm"
        else:
            part = call.name
        # The first norm of a layer does the last addition of the one before.
        residual = self.layer.gives_sum if call.source is self.layer.source else call.takes_sum
        self._blocks[call] = Norm(part, len(call.module.weight), residual, form.gemma, rows)

    def _add_product(self, call: ModuleCall, parent: ModuleCall, cuts: dict[ModuleCall, Cut]) -> None:
        """Layers run as one GEMM if they share an input in attention, or an input and a size as gate and up do."""

        def key(each: ModuleCall) -> object:
            size = None if parent.attended else each.module.out_features
            return each.source, cuts[each].axis, self._weights(each), size

        alike = [each for each in cuts if key(each) == key(call)]
        group = [each for each in alike if each not in self._done] if self._can_join(alike, cuts) else [call]
        self._done.update(group)
        if not call.module.weight.numel():  # as with n_shared_experts=0
            return
        if call in self._routers and parent.name not in self.gaps:
            self.gaps[call.name] = f"only its GEMM is covered ({_NO_ROUTER})"
        made = next((each for each in self._blocks if each.result is call.source), None)
        before: Norm | Activation | None = None
        if isinstance(parent.form, mlp.GatedMLP) and cuts[call].axis == "inputs":
            before = Activation(f"{self._prefix(parent)}activation", parent.form.activation.removesuffix("_and_mul"))
        elif made is not None and [reader for reader in self._readers(made) if not reader.calls] == group:
            block = self._blocks[made]
            if isinstance(block, Norm) and block.rows == 1:
                before = block
                del self._blocks[made]
        self._blocks[call] = Product(self._part(group, parent, cuts), self._linear(group, cuts), before)

    def _weights(self, call: ModuleCall) -> Weights:
        """Routers keep 16 bits, and so does the gate of a shared expert."""
        return Weights() if call in self._routers or call.module.out_features == 1 else self.format_of(call)

    def _can_join(self, group: Sequence[ModuleCall], cuts: dict[ModuleCall, Cut]) -> bool:
        weights = self._weights(group[0])
        if len(group) == 1 or not self.is_checkpoint or weights.format == "dense":
            return True
        for call in group:
            self._linear([call], cuts)  # for its checks
        return can_join(weights, tuple(cuts[call].outputs for call in group), cuts[group[0]].inputs)

    def _linear(self, group: Sequence[ModuleCall], cuts: dict[ModuleCall, Cut]) -> Linear:
        weights = self._weights(group[0])
        for call in group:
            self._check_slices(weights, call.name, cuts[call].axis, *cuts[call].pieces)
        parts, bias = tuple(cuts[call].outputs for call in group), any(call.module.bias is not None for call in group)
        linear = checked_linear(group[0].name, sum(parts), cuts[group[0]].inputs, weights, bias)
        were_apart = self.is_checkpoint and len(parts) > 1 and weights.format != "dense"
        return attrs.evolve(linear, parts=parts) if were_apart else linear

    def _check_slices(self, weights: Weights, name: str, axis: str | None, *sizes: int) -> None:
        """The weights that share a scale must stay on one rank, unless they are a whole row or the whole layer."""
        scheme, tp = weights.scheme, self.ranks.tp
        if not self.is_checkpoint or tp == 1 or (step := scheme.block[axis == "inputs"]) is None:
            return
        if scheme.act_order and axis == "inputs":
            raise ValueError(
                f"tp={tp} cuts through the groups of {name}, which act-order scatters over its inputs; use tp=1, or "
                "capture your engine's calls for --shapes-file"
            )
        for size in sizes:
            if size % step:
                raise ValueError(
                    f"tp={tp} leaves each rank {size} channels of {name}, which cuts through its "
                    f"{scheme.format.upper()} {'groups' if scheme.block[0] == 1 else 'blocks'} of {step}; "
                    "use a smaller tp"
                )

    def _prefix(self, call: ModuleCall) -> str:
        return "shared " if _calls_experts(self._parent(call)) else ""

    def _part(self, group: Sequence[ModuleCall], parent: ModuleCall, cuts: dict[ModuleCall, Cut]) -> str:
        """The usual name of such a GEMM, or else those of its modules."""
        axis = cuts[group[0]].axis
        is_only = len(group) == sum(cut.axis == axis for cut in cuts.values())
        if is_only and axis and isinstance(parent.form, mlp.GatedMLP):
            return self._prefix(parent) + ("down projection" if axis == "inputs" else "gate and up projection")
        if is_only and parent.attended and any(cut.axis for cut in cuts.values()):
            return {"outputs": "qkv projection", "inputs": "output projection", None: "latent projection"}[axis]
        if group[0] in self._routers:
            return "router"
        return " + ".join([group[0].name, *(call.name.rpartition(".")[2] for call in group[1:])])

    def _attention(self, call: ModuleCall, cuts: dict[ModuleCall, Cut]) -> Attention | LatentAttention | None:
        form, attended = call.form, call.attended
        if not isinstance(form, attention.Attention) or attended is None:
            return None
        if form.window_left < 0 and (latent := self._latent(call, attended, cuts)) is not None:
            return latent
        heads, fusion = self.ranks.heads(form.heads), form.fusion
        if fusion is None:
            self.gaps[call.name] = "its own code runs between its GEMMs and attention, such as its RoPE"
        return Attention(
            q_heads=heads.queries,
            kv_heads=heads.keys,
            head_dim=heads.size,
            v_dim=heads.value_size,
            qk_norm=Norm("qk norm", heads.size, gemma=fusion.norm.gemma) if fusion and fusion.norm else None,
            rope=Rope(2 * fusion.rope.pairs, fusion.rope.neox) if fusion and fusion.rope else None,
            sinks=attended.sinks,
            window_left=form.window_left,
            cap=attended.cap,
        )

    def _latent(self, call: ModuleCall, attended: Attended, cuts: dict[ModuleCall, Cut]) -> LatentAttention | None:
        """DeepSeek's, in which one layer gives a latent and a rotary key, and another all keys and values from that."""
        total = attended.heads
        if attended.cap or attended.sinks or total.keys != total.queries:
            return None
        for down, up in ((first, second) for first in cuts for second in cuts if feeds(first, second, call)):
            rank = up.module.in_features
            rope_dim = down.module.out_features - rank
            if rope_dim > 0 and up.module.out_features == total.keys * (total.size - rope_dim + total.value_size):
                break
        else:
            return None
        self._done.add(up)
        interleaves = getattr(call.module.config, "rope_interleave", None)
        if interleaves is None:
            self.gaps[call.name] = "its RoPE is left out, because the config has no rope_interleave"
        return LatentAttention(
            kv_up=self._linear([up], cuts),
            heads=self.ranks.heads(total).queries,
            nope_dim=total.size - rope_dim,
            rope_dim=rope_dim,
            v_dim=total.value_size,
            is_neox=None if interleaves is None else not interleaves,
        )

    def _add_router(self, call: ModuleCall) -> None:
        form, (count, inputs) = call.form, call.module.weight.shape
        weights = Linear(count, inputs, bias=getattr(call.module, "bias", None) is not None)
        if isinstance(form, moe.Router):
            groups = None if form.correction is None else (form.groups[0] or 1, form.groups[1] or 1)
            self._blocks[call] = Router(weights, form.top_k, form.normalize, groups, form.factor, form.wide_logits)
        else:
            is_wide = any(each.dtype == torch.float32 and each.shape[-1] == count for each in call.outputs)
            self._blocks[call] = Product("router", weights, is_wide=is_wide)
            self.gaps[call.name] = f"only its GEMM is covered ({call.reason or _NO_ROUTER})"

    def _add_experts(self, call: ModuleCall, parent: ModuleCall) -> None:
        form, weight = call.form, call.module.down_proj
        if not isinstance(form, moe.Experts):
            self.gaps[call.name] = call.reason or NO_OP
            return
        count, hidden, inner = (weight.mT if form.transposed else weight).shape
        weights = self.format_of(call)
        if weights.format in FORMATS:
            block = FORMATS[weights.format].block
            inner = ceil_div(inner, self.ranks.tp * block) * block
        else:
            inner = self.ranks.share(f"the intermediate size of {call.name}", inner)
        for axis, sizes in ("outputs", (inner, hidden)), ("inputs", (hidden, inner)):
            self._check_slices(weights, call.name, axis, inner)
            weights.check_sizes(call.name, *sizes)
        _check_weights(call.name, 3 * count * inner * hidden)

        router = None
        for each in parent.calls:
            if isinstance(found := self._blocks.get(each), Router) and found.linear.inputs == hidden:
                router = found
                del self._blocks[each]
        self._blocks[call] = Experts(
            router=router,
            count=count,
            top_k=call.inputs[1].shape[-1],
            hidden_size=hidden,
            intermediate_size=inner,
            weights=weights,
            activation=form.activation,
            swiglu=form.swiglu,
            interleaved=form.interleaved and weights.format == "dense",  # `prepare_experts` stacks gate on up.
            bias=getattr(call.module, "down_proj_bias", None) is not None,
        )
