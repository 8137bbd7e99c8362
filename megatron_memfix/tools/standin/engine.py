"""Which Transformer Engine is installed. Nothing here imports it, since that fails without a GPU."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

OLDEST_ON_THE_STAND_IN = Version("2.5")


def _distribution() -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name="transformer_engine")), None)


def release() -> str | None:
    """The installed release, if the stand-in can run its Python."""
    found = _distribution()
    return found.version if found and Version(found.version) >= OLDEST_ON_THE_STAND_IN else None


def is_compiled() -> bool:
    """Whether its extension is there too. The wheel named `transformer_engine` holds only Python."""
    if _distribution() is None:
        return False
    spec = find_spec("transformer_engine")
    package = Path(spec.origin).parent if spec and spec.origin else None
    folders = (package.parent, package, package / "wheel_lib") if package else ()  # editable, from source, from wheels
    return any(any(folder.glob("transformer_engine_torch*.so")) for folder in folders)


def describe(compiled: bool) -> str:
    found = _distribution()
    if found and compiled:
        return f"Transformer Engine {found.version}"
    return f"Transformer Engine {release()} on stand-in kernels" if release() else "an imitation of Transformer Engine"
