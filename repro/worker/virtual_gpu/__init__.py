"""A GPU that counts memory and computes almost nothing, for the unmodified CUDA build of torch."""
