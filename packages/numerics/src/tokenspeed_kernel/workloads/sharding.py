"""How tensor parallelism cuts the linear layers of a module, as in Megatron-LM and the engines that follow it."""

from __future__ import annotations

import attrs

from tokenspeed_kernel.integrations.transformers import linear, norm
from tokenspeed_kernel.integrations.transformers.attention import Heads
from tokenspeed_kernel.integrations.transformers.capturing import ModuleCall


@attrs.frozen
class Cut:
    """A rank's part of a linear layer."""

    outputs: int
    inputs: int
    axis: str | None = None
    """The one that the ranks share, "outputs" or "inputs". None is a copy on each."""
    pieces: tuple[int, ...] = ()
    """A rank's slices along that axis."""

    @classmethod
    def whole(cls, call: ModuleCall) -> Cut:
        return cls(call.module.out_features, call.module.in_features)

    @classmethod
    def by_outputs(cls, call: ModuleCall, *pieces: int) -> Cut:
        return cls(sum(pieces), call.module.in_features, "outputs", pieces)


def linears_of(parent: ModuleCall) -> list[ModuleCall]:
    return [call for call in parent.calls if isinstance(call.form, linear.Linear) and call.rows == 1]


def feeds(first: ModuleCall, second: ModuleCall, parent: ModuleCall) -> bool:
    """Whether the second call reads the result of the first, or a norm of it."""
    norms = [call for call in parent.calls if isinstance(call.form, norm.Norm) and call.source is first.result]
    return any(second.source is call.result for call in (first, *norms))


@attrs.frozen
class Ranks:
    tp: int

    def share(self, what: str, size: int) -> int:
        if size % self.tp:
            raise ValueError(f"tp={self.tp} does not divide {what} ({size})")
        return size // self.tp

    def heads(self, heads: Heads) -> Heads:
        """KV heads are replicated if there are fewer of them than ranks."""
        queries = self.share("num_attention_heads", heads.queries)
        keys = 1 if self.tp % heads.keys == 0 else self.share("num_key_value_heads", heads.keys)
        return attrs.evolve(heads, queries=queries, keys=keys)

    def cuts(self, parent: ModuleCall) -> dict[ModuleCall, Cut]:
        """For attention, an MLP or a recurrent mixer, whose last layer gives a sum over the ranks."""
        *others, last = linears = linears_of(parent)
        closes = last.result is parent.result or (parent.attended is not None and last.source is not parent.source)
        if not others or not closes:
            return {call: self.unknown(call) for call in linears}
        if parent.attended is not None:
            found = {call: self._by_heads(call, parent, parent.attended.heads) for call in others}
        else:
            for name, count in vars(parent.module).items():
                if type(count) is int and name.endswith(("_heads", "n_groups")):
                    self.share(f"{name} of {parent.name}", count)
            found = {
                call: self._evenly(call) if call.source is parent.source else self.unknown(call) for call in others
            }
        inputs = self.share(f"the inputs of {last.name}", last.module.in_features)
        return found | {last: Cut(last.module.out_features, inputs, "inputs", (inputs,))}

    def unknown(self, call: ModuleCall) -> Cut:
        self.check_is_one(call)
        return Cut.whole(call)

    def check_is_one(self, call: ModuleCall) -> None:
        """For a module of which it is not known how ranks share it."""
        if self.tp > 1:
            raise ValueError(
                f"it is not known how ranks share {call.name}; use tp=1, or capture your engine's calls for "
                "--shapes-file"
            )

    def _evenly(self, call: ModuleCall) -> Cut:
        return Cut.by_outputs(call, self.share(f"the outputs of {call.name}", call.module.out_features))

    def _by_heads(self, call: ModuleCall, parent: ModuleCall, total: Heads) -> Cut:
        """A layer that compresses the input of another has no heads."""
        if any(feeds(call, other, parent) for other in linears_of(parent)):
            return Cut.whole(call)
        if call.source is not parent.source and not any(feeds(other, call, parent) for other in linears_of(parent)):
            return self.unknown(call)
        ours, outputs = self.heads(total), call.module.out_features
        if outputs == total.queries * total.size + total.keys * (total.size + total.value_size):
            return Cut.by_outputs(call, ours.queries * ours.size, ours.keys * ours.size, ours.keys * ours.value_size)
        if outputs in (total.keys * total.size, total.keys * total.value_size):
            return Cut.by_outputs(call, outputs // total.keys * ours.keys)
        if outputs % total.queries == 0:
            return Cut.by_outputs(call, outputs // total.queries * ours.queries)
        return self.unknown(call)
