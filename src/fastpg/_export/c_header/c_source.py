"""Formatting of templates, arrays and strings as source code that is valid in both C and C++."""

import textwrap
from collections.abc import Mapping
from string import Template

import numpy as np
from numpy.typing import ArrayLike

type Tables = dict[str, ArrayLike]  # constant arrays by C identifier

_MAX_TABLE_SIZE = 2**21  # elements, which take about 40 MB of source text
_C_TYPES = {"f": "double", "i": "long", "b": "unsigned char"}  # by dtype kind
_VALUES_PER_LINE = {"f": 4, "i": 12, "b": 32}


def render_template(template: str, **values: object) -> str:
    return Template(textwrap.dedent(template).strip("\n")).substitute(values)


def render_block(comment: str, template: str, tables: Mapping[str, ArrayLike], **values: object) -> str:
    """Return a C block that declares `tables` and then runs the statements of `template`."""
    lines = [*(render_table(name, table) for name, table in tables.items()), render_template(template, **values)]
    return "{ /* " + comment + " */\n" + textwrap.indent("\n".join(lines), "    ") + "\n}"


def render_table(name: str, values: ArrayLike) -> str:
    """Return the declaration of a flat constant array. Floats use `repr`, so they round-trip exactly."""
    array = np.asarray(values)
    if array.size > _MAX_TABLE_SIZE:
        raise ValueError(
            f"an exported table must have at most {_MAX_TABLE_SIZE:,} elements; {name} would have {array.size:,}"
        )
    dtype_kind = array.dtype.kind
    literals = list(map(repr, array.astype(float if dtype_kind == "f" else int).ravel().tolist()))
    line_size = _VALUES_PER_LINE[dtype_kind]
    lines = [", ".join(literals[i : i + line_size]) for i in range(0, len(literals), line_size)]
    initializer = lines[0] if len(lines) == 1 else "\n    " + ",\n    ".join(lines) + "\n"
    return f"static const {_C_TYPES[dtype_kind]} {name}[{array.size}] = {{{initializer}}};"
