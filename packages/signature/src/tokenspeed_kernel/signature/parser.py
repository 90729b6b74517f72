"""Reading back the text that formats, signatures and sets of signatures print."""

from __future__ import annotations

import re

from tokenspeed_kernel.signature.formats import FORMAT_NAME, ROLE_NAME, FormatSignature, ScaleFormat, TensorFormat

Product = list[tuple[str, list[TensorFormat]]]


class _Reader:
    """A recursive-descent parser. White space between tokens is ignored."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"expected the text of a signature; got {text!r}")
        self._text = text
        self._rest = text.strip()

    def accept(self, pattern: str) -> str | None:
        match = re.match(pattern, self._rest)
        if match is None:
            return None
        self._rest = self._rest[match.end() :].lstrip()
        return match.group()

    def expect(self, pattern: str, wanted: str) -> str:
        token = self.accept(pattern)
        if token is None:
            column = len(self._text.rstrip()) - len(self._rest) + 1
            raise ValueError(
                f"cannot parse {self._text!r}: expected {wanted} at column {column}; "
                "a signature looks like 'a=dense[storage=torch.bfloat16], b=dense[storage=torch.bfloat16]'"
            )
        return token

    def end(self) -> None:
        self.expect(r"\Z", "the end")

    def product(self, *, choices: bool) -> Product:
        if self.accept(r"none(?=\s*(;|\Z))"):
            return []
        roles: Product = []
        while not roles or self.accept(","):
            name = self.expect(ROLE_NAME, "a role name")
            self.expect("=", "'='")
            formats = [self._tensor()]
            while choices and self.accept(r"\|"):
                formats.append(self._tensor())
            roles.append((name, formats))
        return roles

    def _storage(self) -> str:
        self.expect(r"storage\s*=", "'storage='")
        return self.expect(r"[\w.]+", "a dtype")

    def _tensor(self) -> TensorFormat:
        name = self.expect(FORMAT_NAME, "a format name")
        self.expect(r"\[", "'['")
        dtype = self._storage()
        scale = self._scale() if self.accept(",") else None
        self.expect(r"\]", "']'")
        return TensorFormat(dtype, name, scale)

    def _scale(self) -> ScaleFormat:
        self.expect(r"scale\s*\(", "'scale('")
        granularity = self.expect(r"\w+", "a granularity")
        self.expect(",", "','")
        dtype = self._storage()
        block, dynamic = None, False
        if self.accept(","):
            self.expect(r"block\s*=", "'block='")
            dynamic = self.accept("dynamic") is not None
            if not dynamic:
                sizes = self.expect(r"\(\s*\d+(\s*,\s*\d+)*\s*,?\s*\)", "'dynamic' or a block such as (128, 128)")
                block = [int(size) for size in re.findall(r"\d+", sizes)]
        self.expect(r"\)", "')'")
        return ScaleFormat(dtype, granularity, block, dynamic)


def parse_signature(text: str) -> FormatSignature:
    """The inverse of ``str(signature)``. Spacing, role order and the spelling of dtypes are free."""
    reader = _Reader(text)
    roles = reader.product(choices=False)
    reader.end()
    return FormatSignature([(name, formats[0]) for name, formats in roles])


def parse_products(text: str) -> list[Product]:
    """The products in the text of a set: ``;`` separates products, and ``|`` the choices for one role."""
    reader = _Reader(text)
    if reader.accept(r"empty\Z"):
        return []
    products = [reader.product(choices=True)]
    while reader.accept(";"):
        products.append(reader.product(choices=True))
    reader.end()
    return products
