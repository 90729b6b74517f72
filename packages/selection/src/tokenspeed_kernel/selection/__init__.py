"""Chooses the kernel for a request, and says why: ranking, objectives, oracles, overrides and explanations."""

from tokenspeed_kernel.registry import ref_compatible_with_spec, spec_matches_shape_traits, spec_matches_traits
from tokenspeed_kernel.selection._config import OverridesFileError, clear_config_overrides, load_config_overrides
from tokenspeed_kernel.selection._config import _get_config_override as _get_config_override
from tokenspeed_kernel.selection._config_parser import _parse_overrides as _parse_overrides
from tokenspeed_kernel.selection._errors import NoKernelFoundError
from tokenspeed_kernel.selection._explain import explain, explain_selection
from tokenspeed_kernel.selection._explanation import Candidate, Explanation, Rejection
from tokenspeed_kernel.selection._policy import (
    AutotuneParams,
    SelectionObjective,
    SelectionPolicy,
    SelectionStrategy,
    get_selection_policy,
    set_selection_policy,
)
from tokenspeed_kernel.selection._ranking import ScoreBreakdown, SelectionOracle, register_oracle
from tokenspeed_kernel.selection._ranking import _filter_by_traits as _filter_by_traits
from tokenspeed_kernel.selection._ranking import _oracles as _oracles
from tokenspeed_kernel.selection._ranking import _rank_by_objective as _rank_by_objective
from tokenspeed_kernel.selection._ranking import _score as _score
from tokenspeed_kernel.selection._ranking import _score_objective as _score_objective
from tokenspeed_kernel.selection._ranking import _score_priority as _score_priority
from tokenspeed_kernel.selection._request import _make_cache_key as _make_cache_key
from tokenspeed_kernel.selection._resolve import SelectedKernel
from tokenspeed_kernel.selection._scope import _global_overrides as _global_overrides
from tokenspeed_kernel.selection._scope import kernel_objective, kernel_override
from tokenspeed_kernel.selection._selector import Selector, select_kernel
from tokenspeed_kernel.selection._tuning import Tuner, TuningRequest, set_tuner
from tokenspeed_kernel.selection._warmup import warmup_selection

__all__ = [
    "AutotuneParams",
    "Candidate",
    "Explanation",
    "NoKernelFoundError",
    "OverridesFileError",
    "Rejection",
    "ScoreBreakdown",
    "SelectedKernel",
    "SelectionObjective",
    "SelectionOracle",
    "SelectionPolicy",
    "SelectionStrategy",
    "Selector",
    "Tuner",
    "TuningRequest",
    "clear_config_overrides",
    "explain",
    "explain_selection",
    "get_selection_policy",
    "kernel_objective",
    "kernel_override",
    "load_config_overrides",
    "ref_compatible_with_spec",
    "register_oracle",
    "select_kernel",
    "set_selection_policy",
    "set_tuner",
    "spec_matches_shape_traits",
    "spec_matches_traits",
    "warmup_selection",
]
