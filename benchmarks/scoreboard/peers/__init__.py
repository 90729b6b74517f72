"""The public kernels that the scoreboard times, each called as its own engine calls it."""
