import asyncio
import json
import math

import numpy as np

from onnxfit.api.jobs.curves.downloads import curves_download
from onnxfit.store.jobs.packing import POINT


def test_long_curves_are_valid_json_with_null_for_what_is_not_finite():
    points = np.zeros(120_000, POINT)
    points["step"], points["value"][:3] = np.arange(120_000), [math.nan, -math.inf, 0.1]

    async def body():
        response = curves_download({'a"': np.array_split(points, 7), "b": [points[:1]]})
        return b"".join([piece async for piece in response.body_iterator])

    curves = json.loads(asyncio.run(body()))["curves"]
    assert curves['a"']["step"] == list(range(120_000))
    assert curves['a"']["value"][:3] == [None, None, 0.1]
    assert curves["b"] == {"epoch": [0], "step": [0], "value": [None]}
