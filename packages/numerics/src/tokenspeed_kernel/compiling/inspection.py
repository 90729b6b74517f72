"""Reading a compiler's output: what a binary uses, and whether it multiplies in the types that its source asked for."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import triton

from tokenspeed_kernel.compiling.records import Launch

_MATRIX = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma|v_wmma)[\w.:]*")
_NARROW = re.compile(r"e4m3|e5m2|e2m1|f8f6f4|mxf[48]|fp8|bf8")
_REDUCED_FP32 = re.compile(r"[tx]f32")
# The element types of a dot's two operands in Triton's IR, and its place in the source.
_DOT = re.compile(r"tt\.dot(_scaled)? .*?: tensor<[\dx]+([^,>]+).*? \* tensor<[\dx]+([^,>]+).* loc\((\S+)\)")
_UPCAST = re.compile(r"tt\.fp_to_fp .*: tensor<[\dx]+f8.* loc\((\S+)\)")


def inspect_launch(call: str, metadata: Any, files: Mapping[str, str], *, float32: bool) -> Launch:
    """`float32` says that the call's operands are. TF32 holds any 16-bit ones exactly."""
    paths = {Path(name).suffix: Path(path) for name, path in files.items()}
    assembly = (paths.get(".amdgcn") or paths[".ptx"]).read_text()
    matrix = sorted(set(_MATRIX.findall(assembly)))
    # Gluon has no TTIR.
    faults = list(upcasts((paths.get(".ttir") or paths[".ttgir"]).read_text(), matrix))
    if float32 and any(_REDUCED_FP32.search(name) for name in matrix):
        faults.append("rounds its float32 operands to TF32")
    if ".amdgcn" in paths:
        registers = _number(r"\.vgpr_count:\s+(\d+)", assembly)
        spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly)
    else:
        usage = _cuobjdump("-res-usage", paths[".cubin"])
        registers, spilled = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        sass = _cuobjdump("-sass", paths[".cubin"]) if "wgmma" in assembly else ""
        if unset := unset_registers(sass):
            faults.append(f"is miscompiled: it reads {unset[0]} before anything sets it")
        if overwritten := overwritten_operands(sass):
            faults.append(f"is miscompiled: it writes {overwritten[0]} while a wgmma may still read it")
    return Launch(
        call, metadata.name, metadata.hash, metadata.num_warps, metadata.shared, registers, spilled, matrix, faults
    )


def upcasts(ir: str, matrix: list[str]) -> Iterator[str]:
    """A conversion that the kernel spells out is its own choice. These are the ones that the compiler makes unasked."""
    dots, converted = _DOT.findall(ir), set(_UPCAST.findall(ir))
    # Where Triton's front end upcasts, the conversion has the place of the `tl.dot` itself.
    narrow = [(_is_narrow(a, scaled) and _is_narrow(b, scaled)) or place in converted for scaled, a, b, place in dots]
    wide = [name for name in matrix if not _NARROW.search(name)]
    used = ", ".join(wide) or "scalar instructions"
    if any(narrow) and (wide == matrix or (wide and all(narrow))):
        yield f"is silently upcast: its FP8 or FP4 dot runs on {used}"
    elif not matrix and any(a in ("f16", "bf16") for _, a, _, _ in dots):
        yield f"is silently upcast: its 16-bit dot runs on {used}"


def _is_narrow(element: str, scaled: str) -> bool:
    """`tl.dot_scaled` also takes FP8 and FP4 as bytes."""
    return element.startswith("f8") or (bool(scaled) and element == "i8")


def unset_registers(sass: str) -> list[str]:
    """The uniform registers that an addition reads before any instruction has named them, as ptxas 12.8 can emit."""
    named, unset = set[int](), list[str]()
    for operation, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][A-Z0-9.x_]*) ([^;]*);", sass):
        registers = [int(number) for number in re.findall(r"UR(\d+)", operands)]
        if operation.startswith("UIADD3"):
            unset += [f"UR{number}" for number in registers[1:] if number not in named]
        named.update(registers)
        if registers and re.search(r"\.(64|WIDE)", operation):
            named.add(registers[0] + 1)
    return unset


def overwritten_operands(sass: str) -> list[str]:
    """The registers that a loop writes while a wgmma that has not been waited for has them as its first operand."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([A-Z][A-Z0-9.x_]*) ?([^;]*);", sass)
    places = {int(address, 16): place for place, (address, _, _) in enumerate(code)}
    found = set[int]()
    for end, (_, operation, operands) in enumerate(code):
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if operation.startswith("BRA") else None
        body = code[places.get(int(target[1], 16), end) : end] if target else []
        # A retry of a barrier's wait lies after the kernel's end, and jumps back into it.
        if not any(name == "EXIT" for _, name, _ in body):
            found.update(_written_in_flight([(name, operands) for _, name, operands in body] * 2))
    return [f"R{number}" for number in sorted(found)]


def _written_in_flight(code: list[tuple[str, str]]) -> Iterator[int]:
    groups = [set[int]()]  # The registers of each committed group that is pending, and of the open one.
    for operation, operands in code:
        if "GMMA" in operation:
            if a := re.match(r"R\d+, R(\d+),", operands):
                groups[-1].update(range(int(a[1]), int(a[1]) + 4))
            if "gsb0" in operands:
                groups.append(set())
        elif operation.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.rpartition(",")[2], 16) :]
        elif not operation.startswith(("ST", "LDGSTS", "R2", "WARPSYNC")) and (to := re.match(r"R(\d+),", operands)):
            yield from (int(to[1]) for group in groups if int(to[1]) in group)


def _cuobjdump(flag: str, cubin: Path) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, flag, str(cubin)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"the compiler's output has nothing like {pattern!r}")
    return int(match[1])
