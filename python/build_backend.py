"""maturin's build backend, with every feature that can be compiled here, as in `make install`."""

import glob
import os
import shutil
import subprocess

import maturin
from maturin import (  # noqa: F401
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

NEEDS = {
    "urma": [],
    "verbs": ["libibverbs", "libclang"],
    "ofi": ["libfabric", "libclang"],
    "lttng": ["lttng-ust >= 2.13"],
    "nvtx": ["libclang"],
}

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def has(need: str) -> bool:
    if need == "libclang":
        places = ["/usr/lib*/libclang.so*", "/usr/lib*/llvm*/lib*/libclang.so*"]
        return "LIBCLANG_PATH" in os.environ or any(glob.glob(place) for place in places)
    return bool(shutil.which("pkg-config")) and subprocess.run(["pkg-config", "--exists", need]).returncode == 0


def build_wheel(
    wheel_directory: str, config_settings: dict[str, str] | None = None, metadata_directory: str | None = None
) -> str:
    features = [feature for feature, needs in NEEDS.items() if all(map(has, needs))]
    # maturin reads this only if pip has given it no `build-args`.
    os.environ.setdefault("MATURIN_PEP517_ARGS", f"--features {','.join(features)}")
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
