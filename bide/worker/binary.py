"""Find the `temporal` program, installing a pinned one from conda-forge into the user's cache the first time."""

import os
import shutil
import sys
from pathlib import Path

from filelock import AsyncFileLock
from platformdirs import user_cache_path

from bide.core.errors import ConfigurationError, UnavailableError

# The dev server never migrates its database, so a new version must be tried on an old home first.
VERSION = "1.7.0"


async def temporal_binary() -> Path:
    if named := os.environ.get("BIDE_TEMPORAL_BIN", "").strip():
        if found := shutil.which(os.path.expanduser(named)):
            return Path(found).absolute()
        raise ConfigurationError(
            f"BIDE_TEMPORAL_BIN is {named!r}, which is not a program. "
            "Point it at Temporal's CLI, or unset it and bide installs one."
        )
    try:
        prefix = await install("temporalio-cli", VERSION, user_cache_path("bide"))
    except UnavailableError as error:
        raise UnavailableError(
            f"{error} Or install Temporal's CLI {VERSION} yourself, and set BIDE_TEMPORAL_BIN to its path."
        ) from None
    return next(path for path in prefix.glob("**/bin/temporal*") if path.stem == "temporal")


async def install(package: str, version: str, cache: Path) -> Path:
    """The folder under `cache` that holds this conda-forge package. Any number of processes may ask at once."""
    prefix = cache / f"{package}-{version}"
    done = prefix / ".installed"
    if done.exists():
        return prefix
    try:
        cache.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(cache / "install.lock", run_in_executor=False, thread_local=False):
            if not done.exists():
                print(f"Installing {package} {version} from conda-forge into {prefix}, once.", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                await _download(f"{package}={version}", prefix, cache / "downloads")
                done.touch()
                shutil.rmtree(cache / "downloads", ignore_errors=True)
    except Exception as error:  # Rattler's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise UnavailableError(
            f"Could not install {package} {version} from conda-forge into {cache}: {cause}. "
            "Check that conda.anaconda.org can be reached and that the folder can be written, and try again."
        ) from None
    return prefix


async def _download(spec: str, prefix: Path, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await rattler.solve(
        ["conda-forge"], [spec], gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", execute_link_scripts=False)
