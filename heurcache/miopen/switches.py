"""MIOpen's environment variables that change what becomes of a record, or a problem's key."""

import os

_ON = ("1", "on", "true", "yes", "enable", "enabled")


def setting_that_ignores_records() -> str | None:
    """Return the setting, if any, with which MIOpen runs Find whatever its databases hold."""
    find_mode = os.environ.get("MIOPEN_FIND_MODE", "")
    if find_mode.upper() in ("1", "NORMAL"):
        return f"MIOPEN_FIND_MODE={find_mode}"
    disabled = os.environ.get("MIOPEN_DEBUG_DISABLE_FIND_DB", "")
    if disabled.lower() in _ON:
        return f"MIOPEN_DEBUG_DISABLE_FIND_DB={disabled}"
    enforce = os.environ.get("MIOPEN_FIND_ENFORCE", "")
    return None if enforce.upper() in ("", "1", "NONE") else f"MIOPEN_FIND_ENFORCE={enforce}"


def is_fast_find_mode() -> bool:
    """Say whether MIOpen makes its own guess, in place of a Find, for a problem with no record."""
    return os.environ.get("MIOPEN_FIND_MODE", "").upper() in ("2", "FAST")


def allows_tf32() -> bool:
    """Say whether MIOpen may run FP32 convolutions in TF32, which gives them other keys."""
    return os.environ.get("MIOPEN_TF32_OVERRIDE", "").lower() in _ON
