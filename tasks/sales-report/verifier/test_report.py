import json
from pathlib import Path

import pytest

EXPECTED = json.loads(Path(__file__).with_name("report.json").read_text())


@pytest.mark.parametrize("region", EXPECTED["revenue"])
def test_revenue(workdir, region):
    revenue = json.loads((workdir / "report.json").read_text())["revenue"]
    assert revenue[region] == pytest.approx(EXPECTED["revenue"][region], abs=0.001), f"revenue of {region}"


def test_best_region(workdir):
    report = json.loads((workdir / "report.json").read_text())
    assert report["best_region"] == EXPECTED["best_region"], "refunded and repeated orders do not count"
