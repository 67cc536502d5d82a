"""Describes the machine and the libraries that this process measures with."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import gpu
import torch
from figure_file import Machine

from ucl_fast.ops.backends import native

# The libraries whose speed a figure may depend on, by module and by distribution.
LIBRARIES = {
    "ucl_fast": "ucl-fast",
    "torch": "torch",
    "triton": "triton",
    "numpy": "numpy",
    "sklearn": "scikit-learn",
    "sklearnex": "scikit-learn-intelex",
    "faiss": "faiss-cpu",
    "superkmeans": "superkmeans",
    "sparsekmeans": "sparsekmeans",
    "pytorch_ood": "pytorch-ood",
    "pynndescent": "pynndescent",
    "evoc": "evoc",
    "umap": "umap-learn",
    "onnxruntime": "onnxruntime",
    "flashlib": "flashlib",
    "flash_kmeans": "flash-kmeans",
}


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def gpu_name() -> str | None:
    if gpu.IS_REHEARSAL:
        return "A rehearsal on the PTX executor, whose times mean nothing"
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def this_machine(threads: int = 2, instruction_set: str | None = None) -> Machine:
    """Describes this machine, by default with the best instruction set that it has."""
    return Machine(
        processor=processor_name(),
        instruction_set=instruction_set or native.active_isa(),
        threads=threads,
        gpu=gpu_name(),
    )


def loaded_versions() -> dict[str, str]:
    """Returns the versions of those `LIBRARIES` that this process has imported."""
    versions = {}
    for module, distribution in LIBRARIES.items():
        if module in sys.modules:
            try:
                versions[distribution] = metadata.version(distribution)
            except metadata.PackageNotFoundError:  # It was installed under another name.
                versions[module] = getattr(sys.modules[module], "__version__", "unknown")
    return versions
