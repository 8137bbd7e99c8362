"""Switches the patches on. The .pth file imports this in every Python process, so it imports little itself."""

from types import ModuleType


def enable() -> None:
    """Patch Megatron, mcore-bridge and swift in this process, whether or not they have been imported yet.

    Call it on every rank before the model is built. The first call reads the MEGATRON_MEMFIX_* variables, and raises
    ValueError if one is wrong. Later calls do nothing.
    """
    from megatron_memfix.patches.install import install

    install()


def arm() -> None:
    """Call `enable()` if this process ever imports Megatron."""
    import wrapt

    wrapt.register_post_import_hook(_enable_in_job, "megatron.core")


def _enable_in_job(module: ModuleType) -> None:
    from megatron_memfix.rules import settings
    from megatron_memfix.rules.errors import InputError

    try:
        if settings.switched_on():
            enable()
    except InputError as error:
        # Upstream guards imports with `except Exception`, and would then train unpatched.
        raise SystemExit(f"megatron-memfix: {error}") from None
