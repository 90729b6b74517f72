"""A model of the few PTX instructions that dequantize weights, which runs a kernel's own text in the interpreter."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch


def paired(dtype, function, *words):
    """Each word is two floats, and the result is rounded once."""
    halves = (torch.from_numpy(word.copy()).view(dtype).double() for word in words)
    return function(*halves).to(dtype).view(torch.uint32).numpy()


def lop3(a, b, c, table):
    picked = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1]
    return np.bitwise_or.reduce(picked)


def prmt(a, b, selector):
    sources = [word >> 8 * place & 255 for word in (a, b) for place in range(4)]
    return sum(np.choose(selector >> 4 * place & 15, sources) << 8 * place for place in range(4))


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shr.b32": np.right_shift,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "mul.lo.u32": np.multiply,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "max.u16x2": lambda a, b: np.maximum(a.view(np.uint16), b.view(np.uint16)).view(np.uint32),
    "lop3.b32": lop3,
    "prmt.b32": prmt,
    **{
        f"{name}.rn.{pair}": partial(paired, dtype, function)
        for name, function in {"add": torch.add, "mul": torch.mul, "fma": lambda a, b, c: a * b + c}.items()
        for pair, dtype in {"bf16x2": torch.bfloat16, "f16x2": torch.float16}.items()
    },
}


def registers_of(values, pack):
    """Those that hold `pack` neighbours, for each such run."""
    runs = np.array(values).reshape(-1, pack).view(np.uint8)
    return list(np.pad(runs, ((0, 0), (0, -runs.shape[1] % 4))).view(np.uint32).T.copy())


def run_ptx(builder, text, constraints, operands, types, is_pure, pack):
    """In place of the interpreter's `create_inline_asm`."""
    from triton.runtime.interpreter import TensorHandle, _get_np_dtype

    outputs, words = constraints.count("="), [word for each in operands for word in registers_of(each.data, pack)]
    assert outputs + len(words) == len(constraints.split(","))
    registers = {f"${outputs + place}": word for place, word in enumerate(words)}
    for name, arguments in re.findall(r"^\s*([a-z]\S*) (.*);", text, re.MULTILINE):
        target, *sources = arguments.split(", ")
        values = (registers[x] if x in registers else np.full_like(words[0], int(x, 0)) for x in sources)
        registers[target] = INSTRUCTIONS[name](*values)
    result, dtype = np.stack([registers[f"${place}"] for place in range(outputs)], axis=1), types[0].scalar
    handle = TensorHandle(result.view(_get_np_dtype(dtype)).reshape(operands[0].data.shape), dtype)
    return SimpleNamespace(get_result=lambda place: handle)
