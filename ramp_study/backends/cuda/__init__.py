"""The real GPU. Only this package imports cupy and pynvml."""
