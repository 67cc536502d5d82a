"""Provides the numerical operations, which import nothing heavier than torch.

Each operation's module checks the input, chooses a backend, and holds the reference implementation
in torch, which is the specification for the C++ kernels in `csrc/` and the Triton kernels in
`kernels/`.

NumPy in gives NumPy out, and a tensor gives a tensor on its device. Inputs are never changed.
Floats of any width and strides are read in place, also if read-only or memory-mapped. Results are
float32, or float64 for float64 input.
"""
