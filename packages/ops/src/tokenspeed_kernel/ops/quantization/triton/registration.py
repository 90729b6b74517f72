def register_with_scale(*_: object) -> None:
    """`ops.quantization.gfx942` declares this kernel."""
