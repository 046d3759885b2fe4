import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from upwell_export.compare.recommendation import recommend
from upwell_export.compare.report import write_report
from upwell_export.compare.results import Comparison, Limits, Result, Served, Weights
from upwell_export.compare.table import plain_text
from upwell_export.compression.evaluation import Divergence, Quality
from upwell_export.errors import ExportError

MARKUP = "<b id='x'>\"a\" & $b$ {{ 1 }}</b></title>"


def result(name, kl, perplexity, speed, size=1000):
    errors = None if kl is None else [kl, 0.0]
    return Result(
        name,
        size,
        Quality(perplexity, None if kl is None else Divergence(kl, 0.9, 0.1, 0.99)),
        Weights([0.2, 0.6, 0.2], 1.0, 0.0, errors, errors, False),
        Served(10**9, {"single": speed}) if speed else None,
        None if speed else MARKUP,
    )


def comparison(*results, served=True):
    return Comparison(
        list(results), MARKUP, 100, "a machine", False, {"single": "1 client"} if served else {}
    )


FIELD = (
    result("reference", 0.0, 10, 50),
    result("int8", 0.01, 10.1, 100),
    result("barely faster", 0.04, 10.4, 103, size=600),
    result("int4", 0.2, 12, 150, size=300),
    result("distilled", 0.5, 9, 200),
    result("other vocabulary", None, None, 900, size=100),
    result("broken", math.nan, math.inf, 800, size=100),
    result("not served", 0.001, 10, None),
)


@pytest.mark.parametrize(
    ("limits", "served", "expected"),
    [
        (Limits(kl=0), True, "reference"),
        (Limits(kl=0.05), True, "int8"),
        (Limits(kl=0.2), True, "int4"),
        (Limits(kl=math.inf), True, "distilled"),
        (Limits(perplexity_increase=0), True, "distilled"),
        (Limits(kl=0.3, perplexity_increase=5), True, "int8"),
        (Limits(kl=0.05), False, "barely faster"),
    ],
)
def test_the_recommendation_keeps_to_the_limits(limits, served, expected):
    assert recommend(comparison(*FIELD, served=served), limits).result.name == expected


@pytest.mark.parametrize(
    ("limits", "served", "ending"),
    [
        (Limits(kl=0.05), True, "Variant 4 is 1.50 times as fast, and --max-kl 0.21 would allow it."),
        (Limits(0.3, 5), True, "--max-kl 0.3 --max-perplexity-increase 20 would allow it."),
        (Limits(kl=0.05), False, "nothing. Variant 4 is 50% smaller, and --max-kl 0.21 would allow it."),
        (Limits(kl=1), True, "4.00 times the reference's speed."),
    ],
)
def test_the_recommendation_says_what_a_wider_limit_would_buy(limits, served, ending):
    assert recommend(comparison(*FIELD, served=served), limits).reason.endswith(ending)


def test_the_manual_names_every_field_of_the_json():
    fields = set()
    json.loads(comparison(FIELD[0]).to_json(Limits(), None), object_hook=fields.update)
    manual = (Path(__file__).parents[3] / "docs/guides/compare.md").read_text()
    section = manual.partition("## JSON")[2].partition("\n## ")[0]
    assert fields - {"single"} == set(re.findall(r"`(\w+)`", section)) - {"null"}


def test_nothing_is_recommended_if_nothing_within_the_limits_was_served():
    found = comparison(result("reference", 0.0, 10, None), FIELD[3])
    recommendation = recommend(found, Limits(kl=0.05))
    assert recommendation.result is None
    assert plain_text(found, recommendation).endswith("served has a KL divergence of at most 0.05.")


def test_missing_figures_are_named_in_the_table_and_null_in_json():
    found = comparison(*FIELD)
    rows = plain_text(found, recommend(found, Limits(kl=0.05))).splitlines()
    assert " ".join(rows[2].split()) == "2 1.00 kB 10.10 0.0100 90.0% 0.1000 0.9900 1.00 GB 100.0 int8"
    assert rows[6].count("not comparable") == 5 and rows[8].count("failed") == 2
    broken = json.loads(found.to_json(Limits(math.inf), None), parse_constant=pytest.fail)["results"][6]
    assert broken["quality"]["perplexity"] is None and broken["weights"]["mlp_error"] == [None, 0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def write(path, *results):
    found, limits = comparison(*results), Limits(0.05, 5)
    write_report(path, found, limits, recommend(found, limits))


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    write(tmp_path / "report.html", result(MARKUP, 0.0, 10, 50), *FIELD[5:])
    page = Page(tmp_path / "report.html")
    assert page.tags.isdisjoint({"b", "script", "link"})
    assert MARKUP in page.texts and f"Variant 4 could not be served: {MARKUP}" in page.texts
    assert len(page.addresses) == 2 + 4 and all(each.startswith("data:image/") for each in page.addresses)


def test_a_report_replaces_only_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("upwell_export.compare.charts._data_url", lambda figure: "")
    report, other = tmp_path / "report.html", tmp_path / "index.html"
    other.write_text("<p>mine</p>")
    write(report, FIELD[0])
    write(report, FIELD[1])
    with pytest.raises(ExportError, match="not an earlier report"):
        write(other, FIELD[0])
    assert "int8" in Page(report).texts and other.read_text() == "<p>mine</p>"
    assert set(tmp_path.iterdir()) == {report, other}


def test_a_report_without_weights_keeps_the_rest(tmp_path):
    compared, limits = comparison(*(replace(each, weights=None) for each in FIELD[:2])), Limits(kl=0.05)
    write_report(tmp_path / "report.html", compared, limits, recommend(compared, limits))
    page = (tmp_path / "report.html").read_text()
    assert "int8" in page and page.count("<img") == 1
