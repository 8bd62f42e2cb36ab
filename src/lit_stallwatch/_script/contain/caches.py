"""Libraries' caches. They are no one's results, and filling them again for each run would take minutes."""

import getpass
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from lit_stallwatch._script.contain.aside import is_inside


def caches() -> dict[str, str]:
    """Each by the variable that moves it. People keep their own work in HF_HOME and TORCH_HOME, beside these."""
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    hugging_face = Path(os.environ.get("HF_HOME") or cache / "huggingface")
    usual = {
        "HF_HUB_CACHE": hugging_face / "hub",
        "HF_DATASETS_CACHE": hugging_face / "datasets",
        "HF_MODULES_CACHE": hugging_face / "modules",
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "PYTORCH_KERNEL_CACHE_PATH": cache / "torch" / "kernels",
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{_user()}"),
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or home, ".triton", "cache"),
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "PYTHONPYCACHEPREFIX": "",
    }
    found = {name: os.environ.get(name) or str(path) for name, path in usual.items()}
    return found | {"TORCH_HOME/hub": str(Path(os.environ.get("TORCH_HOME") or cache / "torch", "hub"))}


def shared_caches() -> list[str]:
    """Their real paths. They are made now, as the kernel can let a run write only to a folder that exists."""
    folders = [os.path.realpath(Path(folder).expanduser()) for folder in caches().values() if folder]
    folders = [folder for folder in folders if not is_inside(str(Path.cwd()), [folder])]
    for folder in folders:
        with suppress(OSError):
            Path(folder).mkdir(parents=True, exist_ok=True)
    # CUDA's multi-process service talks to each job through files.
    return list(filter(os.path.isdir, [*folders, os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")]))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"
