"""HTML templates, in which users' text stays text."""

from __future__ import annotations

import functools

import jinja2

from xrayprep.errors import counted
from xrayprep.reporting.charts import ratio_position
from xrayprep.reporting.names import shorten


@functools.cache
def template(name: str, package: str = "xrayprep.reporting") -> jinja2.Template:
    """Return a file of a package's `templates` folder. It may use the report's macros and style."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(package), jinja2.PackageLoader("xrayprep.reporting")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        shorten=shorten,
        counted=counted,
        number="{:,.0f}".format,
        ratio=_ratio,
        percent="{:.2f}%".format,
        ratio_position=ratio_position,
    )
    return environment.get_template(name)


def _ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:,.{(value < 1) + (value < 100)}f}"
