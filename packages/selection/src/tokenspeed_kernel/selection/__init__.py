"""Chooses the kernel for a request, and says why: ranking, overrides, measurements and explanations."""

from tokenspeed_kernel.registry import ref_compatible_with_spec, spec_matches_shape_traits, spec_matches_traits
from tokenspeed_kernel.selection._config import OverridesFileError, clear_config_overrides, load_config_overrides
from tokenspeed_kernel.selection._config import _get_config_override as _get_config_override
from tokenspeed_kernel.selection._config_parser import _parse_overrides as _parse_overrides
from tokenspeed_kernel.selection._errors import NoKernelFoundError
from tokenspeed_kernel.selection._evidence import Evidence, is_tuned, record_measurement, shipped_launches
from tokenspeed_kernel.selection._explain import explain, explain_selection
from tokenspeed_kernel.selection._explanation import Candidate, Explanation, Rejection
from tokenspeed_kernel.selection._first_use import CHECK_ENV_VAR, FirstUseVerdict
from tokenspeed_kernel.selection._measured import is_capturing, tuning_request
from tokenspeed_kernel.selection._measurement import Measurement, Trial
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
from tokenspeed_kernel.selection._ranks import agree_on_tuning
from tokenspeed_kernel.selection._record import (
    RecordFileError,
    current_record_file,
    evidence_of,
    find_verification,
    identity_of,
    is_installed_kernel,
    is_verified,
    keep_verification,
    replace_verifications,
    turn_to_check,
    verification,
    verifications_of,
)
from tokenspeed_kernel.selection._request import _make_cache_key as _make_cache_key
from tokenspeed_kernel.selection._resolve import SelectedKernel
from tokenspeed_kernel.selection._scope import _global_overrides as _global_overrides
from tokenspeed_kernel.selection._scope import kernel_objective, kernel_override, without_tuning
from tokenspeed_kernel.selection._selector import Selector, select_kernel
from tokenspeed_kernel.selection._shape import ShapeClass
from tokenspeed_kernel.selection._store import TuningFile, TuningFileError
from tokenspeed_kernel.selection._tables import current_tuning_file, load_tuning_file
from tokenspeed_kernel.selection._tuning import (
    CannotTune,
    Tuner,
    TuningRequest,
    autotune_frozen,
    freeze_autotuning,
    set_tuner,
    unfreeze_autotuning,
)
from tokenspeed_kernel.selection._verification import Verification
from tokenspeed_kernel.selection._warmup import warmup_selection

__all__ = [
    "CHECK_ENV_VAR",
    "AutotuneParams",
    "Candidate",
    "CannotTune",
    "Evidence",
    "Explanation",
    "FirstUseVerdict",
    "Measurement",
    "NoKernelFoundError",
    "OverridesFileError",
    "RecordFileError",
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
    "Verification",
    "agree_on_tuning",
    "autotune_frozen",
    "clear_config_overrides",
    "current_record_file",
    "current_tuning_file",
    "evidence_of",
    "explain",
    "explain_selection",
    "find_verification",
    "freeze_autotuning",
    "get_selection_policy",
    "identity_of",
    "is_capturing",
    "is_installed_kernel",
    "is_tuned",
    "is_verified",
    "keep_verification",
    "kernel_objective",
    "kernel_override",
    "load_config_overrides",
    "load_tuning_file",
    "record_measurement",
    "ref_compatible_with_spec",
    "register_oracle",
    "replace_verifications",
    "select_kernel",
    "set_selection_policy",
    "set_tuner",
    "shipped_launches",
    "spec_matches_shape_traits",
    "spec_matches_traits",
    "tuning_request",
    "turn_to_check",
    "unfreeze_autotuning",
    "verification",
    "verifications_of",
    "warmup_selection",
    "without_tuning",
]
