"""Expert layers through aiter's `fused_moe`. Each format has a module, and `layer` holds what they share."""
