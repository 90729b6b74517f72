"""What the definitions of the norms, the gated activations and the Hadamard transform share.

Their kernels fill the outputs that they are given. Each op supplies its result in float64 and a bound on what fp32
arithmetic adds to it, and this package accounts for storing that result as a float or as FP8.
"""
