"""Filling in the HTML pages. Users' text is escaped, and stays text."""

import math
from pathlib import Path
from typing import Any

import jinja2

from numerics.reporting.claims import waive_flags
from numerics.reporting.text import number, percent, safe


def rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else safe(value).plain,
    )
    environment.filters["number"] = number
    environment.filters["waive_flags"] = waive_flags
    environment.filters["share"] = lambda used: percent(float(used)) if math.isfinite(float(used)) else ""
    return environment.from_string(Path(__file__).with_name(template).read_text("utf-8")).render(values)
