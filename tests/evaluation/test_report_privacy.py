"""The report shows nothing that rests on fewer than five rows."""

import re

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def render_page(run_command, tmp_path):
    def render_page(table, *flags):
        table.to_csv(tmp_path / "rows.csv", index=False)
        fit = "sofia-fit", "rows.csv", "--label", "y", "--encoder", "none", "-o", "model", "--report", "page.html"
        run_command(*fit, *flags)
        return (tmp_path / "page.html").read_text()

    return render_page


def make_table(row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"team": rng.choice(["red", "blue"], row_count), "x": rng.uniform(0, 9, row_count).round(2)})
    return table.assign(day=np.arange(row_count), y=table.x + 5 * (table.team == "red") + rng.normal(size=row_count))


def test_rare_levels_and_extreme_values_are_not_shown(render_page):
    table = make_table(200)
    table.loc[:3, "team"], table.loc[9, "x"], table.loc[10:11, "x"] = "auditors", 13.7, np.nan
    page = render_page(table)
    text = re.sub("<[^>]*>", " ", page.partition("<body>")[2])
    assert "Errors by segment" in text and "blue" in text
    assert [secret for secret in ("auditors", "13.7", "missing") if secret in text] == []


@pytest.mark.parametrize("row_count", [4, 12, 60])
@pytest.mark.parametrize("is_classification", [False, True])
def test_every_plot_has_at_most_one_point_per_five_rows(render_page, row_count, is_classification):
    table = make_table(row_count)
    if is_classification:
        table["y"] = (table.y > table.y.median()).astype(int)
    page = render_page(table, *(["--time", "day"] if row_count == 60 else []))
    point_counts = [path.count("M") for path in re.findall(r'<path d="([^"]*)" class="dots', page)]
    assert max(point_counts, default=0) <= row_count // 5
    assert point_counts or row_count < 5
