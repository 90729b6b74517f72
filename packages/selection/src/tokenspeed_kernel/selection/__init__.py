"""Chooses the kernel for a request, and says why: ranking, overrides, measurements and explanations."""

from tokenspeed_kernel.registry import ref_compatible_with_spec, spec_matches_shape_traits, spec_matches_traits
from tokenspeed_kernel.selection.decision import SelectedKernel
from tokenspeed_kernel.selection.errors import NoKernelFoundError
from tokenspeed_kernel.selection.explanation import Candidate, Explanation, Rejection
from tokenspeed_kernel.selection.measurement import Measurement, Trial
from tokenspeed_kernel.selection.overrides import OverridesFileError, clear_config_overrides, load_config_overrides
from tokenspeed_kernel.selection.overrides import _get_config_override as _get_config_override
from tokenspeed_kernel.selection.overrides_parser import _parse_overrides as _parse_overrides
from tokenspeed_kernel.selection.policy import (
    AutotuneParams,
    SelectionObjective,
    SelectionPolicy,
    SelectionStrategy,
    get_selection_policy,
    set_selection_policy,
)
from tokenspeed_kernel.selection.ranking import ScoreBreakdown, SelectionOracle, register_oracle
from tokenspeed_kernel.selection.ranking import _filter_by_traits as _filter_by_traits
from tokenspeed_kernel.selection.ranking import _oracles as _oracles
from tokenspeed_kernel.selection.ranking import _rank_by_objective as _rank_by_objective
from tokenspeed_kernel.selection.ranking import _score as _score
from tokenspeed_kernel.selection.ranking import _score_objective as _score_objective
from tokenspeed_kernel.selection.ranking import _score_priority as _score_priority
from tokenspeed_kernel.selection.ranks import agree_on_tuning
from tokenspeed_kernel.selection.request import _make_cache_key as _make_cache_key
from tokenspeed_kernel.selection.scope import _global_overrides as _global_overrides
from tokenspeed_kernel.selection.scope import kernel_objective, kernel_override, without_tuning
from tokenspeed_kernel.selection.selector import Selector, explain, explain_selection, select_kernel, warmup_selection
from tokenspeed_kernel.selection.shape_class import ShapeClass
from tokenspeed_kernel.selection.store import TuningFile, TuningFileError
from tokenspeed_kernel.selection.timed_choice import is_capturing, tuning_request
from tokenspeed_kernel.selection.tuner import (
    CannotTune,
    Tuner,
    TuningRequest,
    autotune_frozen,
    freeze_autotuning,
    set_tuner,
    unfreeze_autotuning,
)
from tokenspeed_kernel.selection.tuning_lookup import Evidence, is_tuned, record_measurement, shipped_launches
from tokenspeed_kernel.selection.tuning_store import current_tuning_file, load_tuning_file

__all__ = [
    "AutotuneParams",
    "Candidate",
    "CannotTune",
    "Evidence",
    "Explanation",
    "Measurement",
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
    "ShapeClass",
    "Trial",
    "Tuner",
    "TuningFile",
    "TuningFileError",
    "TuningRequest",
    "agree_on_tuning",
    "autotune_frozen",
    "clear_config_overrides",
    "current_tuning_file",
    "explain",
    "explain_selection",
    "freeze_autotuning",
    "get_selection_policy",
    "is_capturing",
    "is_tuned",
    "kernel_objective",
    "kernel_override",
    "load_config_overrides",
    "load_tuning_file",
    "record_measurement",
    "ref_compatible_with_spec",
    "register_oracle",
    "select_kernel",
    "set_selection_policy",
    "set_tuner",
    "shipped_launches",
    "spec_matches_shape_traits",
    "spec_matches_traits",
    "tuning_request",
    "unfreeze_autotuning",
    "warmup_selection",
    "without_tuning",
]
