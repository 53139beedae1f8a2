"""One HTML file with no script and nothing to fetch. The charts are boxes that CSS places, so all words stay text."""

import base64
import io
import math
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from graphopt.comparing import tables
from graphopt.comparing.gains import gains
from graphopt.comparing.results import Comparison
from graphopt.errors import DataError

_MOST_TICKS = 5
_BLUE = 31, 111, 197


class Axis(NamedTuple):
    ticks: list[float]

    @classmethod
    def around(cls, *values: float) -> Axis:
        """Round numbers that cover zero and the values."""
        low, high = min(0, *values), max(0, *values)
        rough = (high - low or 1) / _MOST_TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return cls([step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def at(self, value: float) -> str:
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


def _heat_map(shares: list[list[float]]) -> str:
    """An image's address that holds the image, with a pixel for each share."""
    opacity = Image.fromarray((255 * np.array(shares, float).clip(0, 1)).astype(np.uint8))
    (image := Image.new("RGB", opacity.size, _BLUE)).putalpha(opacity)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def as_html(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphopt.comparing"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": tables.figure, "percent": tables.percent, "heat_map": _heat_map}
    environment.globals |= {"Axis": Axis, "tables": tables}
    try:
        return environment.get_template("page.html").render(comparison=comparison, gains=list(gains(comparison)))
    except (jinja2.UndefinedError, TypeError, ValueError, ArithmeticError) as error:
        raise DataError(f"the report holds figures that cannot be drawn ({error}); measure again") from error
