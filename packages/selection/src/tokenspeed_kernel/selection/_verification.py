"""One line of a record: what a kernel's checks showed, and of which code, chip and libraries."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, Literal

import attrs
from attrs.validators import deep_mapping, in_, instance_of

from tokenspeed_kernel.selection._measurement import fields_of
from tokenspeed_kernel.selection.files import without_home

_TEXT = instance_of(str)

Outcome = Literal["passed", "failed", "unbuildable"]


@attrs.frozen(kw_only=True)
class Verification:
    kernel: str = attrs.field(validator=_TEXT)
    source: str = attrs.field(validator=_TEXT)
    """A digest of the kernel's code, and of the calls that it accepts."""
    chip: str = attrs.field(validator=_TEXT)
    versions: Mapping[str, str] = attrs.field(validator=deep_mapping(_TEXT, _TEXT, instance_of(dict)))
    """Of the libraries that build or hold the kernel."""
    signature: str = attrs.field(default="", validator=_TEXT)
    """Empty for every one that the kernel has."""
    call: str = attrs.field(default="", validator=_TEXT)
    """Empty for every case of the op's definition."""
    outcome: Outcome = attrs.field(validator=in_(("passed", "failed", "unbuildable")))
    reason: str = attrs.field(default="", validator=_TEXT, converter=without_home)
    cases: int = attrs.field(default=1, validator=instance_of(int))
    date: str = attrs.field(default="", validator=_TEXT)

    @cached_property
    def setting(self) -> Hashable:
        return self.kernel, self.chip, frozenset(self.versions.items())

    @cached_property
    def key(self) -> Hashable:
        """A record holds one verification for each."""
        return self.setting, self.source, self.signature, self.call

    def over(self, older: Verification | None) -> Verification:
        return self

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, value: value != field.default)

    @cached_property
    def json(self) -> str:
        return f" {json.dumps(self.to_dict())}"

    @classmethod
    def from_dict(cls, data: Any) -> Verification:
        """Raises a ValueError that says what is wrong."""
        try:
            return cls(**fields_of(cls, data))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{error.args[0]:.200}") from None
