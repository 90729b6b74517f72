"""The portable `argmax` and `sample`."""

from tokenspeed_kernel.ops.sampling import formats
from tokenspeed_kernel.ops.sampling.triton import draw, greedy
from tokenspeed_kernel.ops.triton_support.declare import declare

declare("sampling.argmax", greedy.argmax, formats.signature)
declare("sampling.sample", draw.sample, formats.signature)
