from tokenspeed_kernel.numerics.rowwise import Operands, Plan, in_a_projection, memory_cases

__all__ = ["Operands", "Plan", "in_a_projection", "memory_cases"]
