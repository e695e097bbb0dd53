import csv
import io
import math
from xml.etree import ElementTree

import numpy as np
import pytest

from onnxfit.api.jobs.curves.plot import curves_svg
from onnxfit.api.jobs.curves.table import curves_csv
from onnxfit.store.jobs.packing import POINT
from tests.service import expect


def points(steps, values):
    whole = np.array([(1, step, value) for step, value in zip(steps, values, strict=True)], POINT)
    return np.split(whole, range(5000, len(whole), 5000))


def table(curves, **dialect):
    return list(csv.reader(io.StringIO(b"".join(curves_csv(curves)).decode()), **dialect))


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def job_id(service, model_id, dataset_id):
    spec = {"optimizer": {"learning_rate": 0.01}, "epochs": 4, "validation": {"fraction": 0.2, "every_epochs": 2}}
    return service.train(model_id, dataset_id, name="<script>alert(1)</script>", **spec)[0]["id"]


@pytest.mark.parametrize("query", [{"per": "epoch"}, {"per": "step"}, {"per": "step", "after_step": 7}])
def test_csv_holds_exactly_the_numbers_of_the_json(service, job_id, query):
    response = expect(service.http.get(f"/v1/jobs/{job_id}/curves", params=query | {"format": "csv"}), 200)

    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    rows = list(csv.DictReader(io.StringIO(response.text)))
    for name, curve in service.curves(job_id, **query).items():
        found = [(int(row["epoch"]), int(row["step"]), float(row[name])) for row in rows if row[name]]
        assert found == list(zip(curve["epoch"], curve["step"], curve["value"], strict=True))


def test_long_curves_of_unequal_density_share_their_rows():
    rows = table({"a": points(range(1, 9001), range(9000)), "b": points([3, 8000], [-math.inf, 0.5])})

    assert [int(row[1]) for row in rows[1:]] == list(range(1, 9001))
    assert {row[1]: row[3] for row in rows[1:] if row[3]} == {"3": "NaN", "8000": "0.5"}
    assert [float(row[2]) for row in rows[1:]] == list(range(9000))


def test_plot_of_a_long_curve_keeps_a_lone_spike_and_a_lone_gap():
    values = np.ones(100_000)
    values[31_234], values[77_777] = 1e6, math.nan

    svg = ElementTree.fromstring(curves_svg("long", {"train/loss": points(range(100_000), values)}, "step"))

    (line,) = [each.find("{*}path").get("d") for each in svg.findall(".//{*}g[{*}title]")]
    heights = [float(point.split()[1]) for point in line.replace("M", "L").split("L")[1:]]
    assert line.count("M") == 2
    assert len(heights) < 3000
    assert sum(height < max(heights) for height in heights) == 1


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("name", ["=1+1", "a,+1", 'a;"=1"', "a; @SUM(1)", "a\t=1", "a\r\n-1", 'a",=1'])
def test_no_name_becomes_a_formula_however_a_spreadsheet_splits_it(name, delimiter):
    header, _ = table({name: points([1], [1]), f"train/loss/{name}": points([1], [1])}, delimiter=delimiter)

    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in header)


@pytest.mark.parametrize("per", ["epoch", "step"])
def test_plot_shows_losses_metrics_and_the_rate_and_can_run_no_script(service, job_id, per):
    response = expect(service.http.get(f"/v1/jobs/{job_id}/curves", params={"per": per, "format": "svg"}), 200)

    assert response.headers["content-type"] == "image/svg+xml"
    assert "script-src 'none'" in response.headers["content-security-policy"]
    wanted = {"<script>alert(1)</script>", "train/loss", "validation/loss", "RMSE", "Learning rate", per}
    assert wanted <= set(texts(response.text))


def test_job_without_points_has_a_header_and_an_empty_plot():
    assert table({}) == [["epoch", "step"]]
    assert "No values to show" in texts(curves_svg("queued", {}, "epoch"))
