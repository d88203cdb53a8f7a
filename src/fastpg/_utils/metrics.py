"""Validation of the `metrics` and `constraints` arguments."""

from collections.abc import Iterable, Mapping

from . import validation

_RESERVED_NAMES = "elapsed", "action_mask"  # keys of `info` that have another meaning


def validate_metric_names(names: Iterable[str] | None, parameter: str = "metrics") -> tuple[str, ...]:
    """Return the distinct `names` in their order. A single string is one name."""
    if names is None:
        return ()
    if not isinstance(names, Iterable):
        raise TypeError(f"{parameter} must be a list of names, such as ['cycles']; got {names!r:.80}")
    entries = [names] if isinstance(names, str) else sorted(names, key=str) if isinstance(names, set) else list(names)
    for name in entries:
        if not isinstance(name, str):
            raise TypeError(f"each name in {parameter} must be a string; got {name!r:.80}")
        if not name.strip() or name in _RESERVED_NAMES:
            raise ValueError(f"a name in {parameter} must not be empty, 'elapsed' or 'action_mask'; got {name!r}")
    return tuple(dict.fromkeys(map(str, entries)))


def validate_constraints(constraints: Mapping[str, float]) -> dict[str, float]:
    """Return the finite limit of each metric. Any object with `items`, such as a pandas Series, is accepted."""
    if not hasattr(constraints, "items"):
        raise TypeError(f"constraints must be a dict of limits, such as {{'cycles': 250}}; got {constraints!r:.80}")
    limits = dict(constraints.items())
    names = validate_metric_names(limits, "constraints")
    return {name: validation.validate_number(f"constraints[{name!r}]", limits[name]) for name in names}
