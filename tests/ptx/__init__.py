"""The PTX executor: runs the code that Triton compiles for an NVIDIA GPU on CPU tensors.

It finds races, stray accesses and uninitialised values, and counts instructions and bytes.
docs/internals/contributing.md says how to use it, and what it cannot see.

A launch passes through these files in turn:

    driver.py       stands in for Triton's CUDA driver
    parse.py        splits the PTX text into statements
    decode.py       turns the statements into the machine's instructions
    arithmetic.py   compiles a C function for each opcode that works lane by lane
    launch.py       lays the tensors out, runs the machine, and reports faults and counts
    machine.cpp     runs programs and warps, on memory.h and tensor_cores.h
"""

from ptx.driver import CARDS, Driver, install, problem
from ptx.launch import KernelFault, Launch, Settings
from ptx.parse import Unsupported

__all__ = [
    "CARDS",
    "Driver",
    "KernelFault",
    "Launch",
    "Settings",
    "Unsupported",
    "install",
    "problem",
]
