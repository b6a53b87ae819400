"""The one place where a model is run, and the low-rank kernels. It needs only torch."""
