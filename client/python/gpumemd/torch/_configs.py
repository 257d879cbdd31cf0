"""Whether two config files describe the same model."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ._recipe import HARMLESS_SETTINGS


def find_difference(old: bytes, new: bytes, ignored: Collection[str] = ()) -> str | None:
    """A setting of `new` that can change the model, in words: "another 'size' (4, not 2)".

    The settings `ignored` do not count, in the model's own config or in those of its parts.
    """
    if old == new:
        return None
    before, after = (
        dict(_flatten(_with_defaults(json.loads(config)), ignored)) for config in (old, new)
    )
    for key in sorted(before.keys() | after.keys()):
        old_value, new_value = before.get(key), after.get(key)
        if old_value != new_value and repr(old_value) != repr(new_value):  # NaN equals nothing.
            return f"another {key!r} ({new_value!r}, not {old_value!r})"
    return None


def _with_defaults(settings: Any) -> Mapping[str, Any]:
    """Each release of transformers saves other defaults, and some settings by other names."""
    if not isinstance(settings, dict):
        return {"list": settings}
    if "model_type" not in settings or "auto_map" in settings:  # Its own code has the defaults.
        return settings
    from transformers import CONFIG_MAPPING

    try:
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    except Exception:  # An unknown type, or settings that transformers refuses.
        return settings
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _flatten(
    settings: Mapping[str, Any], ignored: Collection[str], path: str = ""
) -> Iterator[tuple[str, object]]:
    is_config = not path or "model_type" in settings
    for key, value in settings.items():
        if key in HARMLESS_SETTINGS or (is_config and key in ignored):
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, ignored, f"{path}{key}.")
        else:
            yield path + key, value
