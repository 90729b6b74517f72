"""The base of the row-wise ops' input generators."""

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import pdl_features
from tokenspeed_kernel.numerics.inputs import InputGenerator


class RowInputGenerator(InputGenerator):
    def unlike_rows(self, M: int, K: int) -> torch.Tensor:
        """fp32 rows and columns of unlike sizes, so that one taken for another shows."""
        return self.normal(M, K) * torch.exp2(self.uniform(M, 1) * 4 - 3) * torch.exp2(self.uniform(K) * 3 - 2)

    def within(self, size: float, *shape: int) -> torch.Tensor:
        """fp32 values from -size to size."""
        return (self.uniform(*shape) * 2 - 1) * size

    def unwritten(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return poison(torch.empty(shape, dtype=dtype or self.dtype, device=self.device))

    @staticmethod
    def hints(params: Params) -> Inputs:
        return {"enable_pdl": True} if pdl_features(params) else {}
