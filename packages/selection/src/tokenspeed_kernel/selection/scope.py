"""Settings that hold for one thread or asyncio task: `kernel_override` and `kernel_objective`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import attrs

from tokenspeed_kernel.selection.policy import SelectionObjective, require_name, to_objective


@attrs.frozen(eq=False)
class Scope:
    """What one `with` block sets, or all the open ones together. Hashed by identity, which is fast."""

    overrides: Mapping[tuple[str, str], str] = attrs.field(factory=dict)
    objective: SelectionObjective | None = None
    tuning: bool = False
    ignores_variables: bool = False


@functools.lru_cache(maxsize=256)
def _shared_scope(
    overrides: frozenset[tuple[tuple[str, str], str]], objective: SelectionObjective | None, *flags: bool
) -> Scope:
    """One object per content, so that a block entered on every step finds the answers of the step before."""
    return Scope(dict(overrides), objective, *flags)


_open_blocks: ContextVar[tuple[Scope, ...]] = ContextVar("tokenspeed_kernel_blocks", default=())
_NO_BLOCKS = _shared_scope(frozenset(), None, False, False)
_scope: ContextVar[Scope] = ContextVar("tokenspeed_kernel_scope", default=_NO_BLOCKS)
current_scope = _scope.get


def _set_blocks(blocks: tuple[Scope, ...]) -> None:
    overrides: dict[tuple[str, str], str] = {}
    objective = None
    for block in blocks:
        overrides.update(block.overrides)
        objective = block.objective or objective
    _open_blocks.set(blocks)
    flags = any(block.tuning for block in blocks), any(block.ignores_variables for block in blocks)
    _scope.set(_shared_scope(frozenset(overrides.items()), objective, *flags))


@contextmanager
def _entered(block: Scope) -> Iterator[None]:
    _set_blocks((*_open_blocks.get(), block))
    try:
        yield
    finally:
        # Not a token reset: generators that share a thread can leave their blocks in any order.
        _set_blocks(tuple(other for other in _open_blocks.get() if other is not block))


@contextmanager
def kernel_override(family: str, mode: str, kernel_name: str) -> Iterator[None]:
    """Force a kernel, or a solution, for one operator in this thread or task. The innermost block wins."""
    operator = (require_name(family, "family").strip().lower(), require_name(mode, "mode").strip().lower())
    with _entered(Scope(overrides={operator: require_name(kernel_name, "kernel_name").strip()})):
        yield


@contextmanager
def kernel_objective(objective: SelectionObjective | str) -> Iterator[None]:
    """Select for `objective` in this thread or task, for every operator. The innermost block wins."""
    with _entered(Scope(objective=to_objective(objective))):
        yield


def without_tuning() -> AbstractContextManager[None]:
    """Time nothing for the selections in this thread or task, as for those that a tuner itself causes."""
    return _entered(Scope(tuning=True))


def without_override_variables() -> AbstractContextManager[None]:
    """Let `kernel_override` outrank the environment in this thread or task, for calls that are not the user's."""
    return _entered(Scope(ignores_variables=True))


# Its `clear()` ends every `kernel_override` and `kernel_objective` block of this thread or task.
_global_overrides = SimpleNamespace(clear=lambda: _set_blocks(()))
