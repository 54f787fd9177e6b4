"""LitGPT models on the host, which reads LitGPT's configs without importing it."""
