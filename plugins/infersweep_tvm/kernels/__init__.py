"""One file for each family of kernels: what it computes, its schedule, and its search space."""
