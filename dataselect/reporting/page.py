"""From a report's content to one HTML file that needs nothing else."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from dataselect.errors import counted
from dataselect.evaluation.table import METRICS
from dataselect.pool.urls import redact
from dataselect.reporting import figures
from dataselect.reporting.content import Content
from dataselect.reporting.plots import SPAN
from dataselect.reporting.support import DRAWS

LONGEST_TEXT = 2000  # characters
# Controls, overrides of the writing direction, and the surrogates of a file name that is not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(content: Content) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dataselect.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (text, number, percent, signed, counted, stages)}
    environment.globals.update(figures=figures, SPAN=SPAN, DRAWS=DRAWS, METRICS=METRICS)
    return environment.get_template("page.html").render(vars(content)).encode()


def _finalize(value: Any) -> Any:
    """Every string passes here before it is escaped, so no template can forget to clean one."""
    return _cleaned(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _cleaned(value: str) -> str:
    return UNPRINTABLE.sub("\ufffd", redact(value))


def text(value: Any, longest: int = LONGEST_TEXT) -> str:
    """A user's text, shortened. Credentials go first, since a cut URL may no longer look like one."""
    whole = _cleaned(str(value))
    return whole if len(whole) <= longest else f"{whole[: longest - 1].rstrip()}…"


def number(value: float) -> str:
    """1,243 or 0.0312."""
    whole = isinstance(value, int | np.integer) or abs(value) >= 100
    return (f"{value:,.0f}" if whole else f"{value:.3g}").replace("-", "−")


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if 0 < share < 0.001 else f"{share:.1%}"


def signed(points: float) -> str:
    return f"{points:+z.1f}".replace("-", "−")


def stages(recipe: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each stage's name and settings, in the order that they ran."""
    if isinstance(earlier := recipe.get("within"), Mapping):
        yield from stages(earlier)
    for stage, settings in recipe.items():
        if stage != "within":
            pairs = settings.items() if isinstance(settings, Mapping) else [("value", settings)]
            yield stage, {name.replace("_", "-"): _setting(value) for name, value in pairs}


def _setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "auto" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
