"""Settings as transformers 4 spelled them. Engines that read only those keys use their defaults without a word."""

from typing import Any

OF_EVERY_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
OF_MULTIMODAL_ROPE = {"mrope_section", "mrope_interleaved", "interleaved"}  # on text alone these change nothing


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """Return the parameters of each RoPE, first that of full attention."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        return [parameters]
    return [parameters[kind] for kind in sorted(parameters) if isinstance(parameters[kind], dict)]


def period_of_full_attention(config: Any) -> int | None:
    """Return n if every nth block, and no other, attends to all tokens. Engines often know only such patterns."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    return period if full == [(index + 1) % period == 0 for index in range(len(full))] else None


def older_rope_keys(config: Any) -> dict[str, Any]:
    if not (ropes := ropes_of(config)):
        return {}
    rope = ropes[0]
    scaling = {key: rope[key] for key in rope if key not in OF_EVERY_ROPE}
    scaling |= dict.fromkeys(("type", "rope_type"), rope["rope_type"])
    keys = {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else scaling}
    keys["partial_rotary_factor"] = rope.get("partial_rotary_factor", 1.0)
    if sliding := config.rope_parameters.get("sliding_attention"):
        keys["rope_local_base_freq"] = sliding["rope_theta"]
    return keys
