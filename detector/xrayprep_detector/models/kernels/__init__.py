"""Hand-written CPU and CUDA kernels, each imported only when its device needs it."""
