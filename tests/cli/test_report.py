"""The report in a real browser: Chromium, if it is on PATH."""

import html
import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="there is no chromium on PATH")]

NUMERIC_NAMES = ["</style><script>alert(1)</script>", "W" * 150, "سعر \u202ethe price", "a&amp;b \"c\" 'd' {0} %s"]
CATEGORY, LEVELS = "<img src=x onerror=alert(1)>", ["</svg><!--", "L" * 120, "]]>&#60;"]
LABEL, CLASSES = "</title><b>y", np.array(["<i>yes", "N" * 90, "<plaintext>"])

# The report blocks scripts, so a wrapper page loads it in an iframe of feature width and measures it.
FRAMES = """<!doctype html><meta charset="utf-8">%s<script>onload = () => {
const results = [...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = [...page.querySelectorAll("*")], box = e => e.getBoundingClientRect();
  const within = (e, outer) => box(e).left >= box(outer).left - 1 && box(e).right <= box(outer).right + 1;
  const scrolls = e => e.closest(".scroll") && getComputedStyle(e.closest(".scroll")).overflowX == "auto";
  return {
    tags: all.map(e => e.localName),
    text: page.body.textContent,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    outside: all.filter(e => box(e).width && e.closest("section") && !scrolls(e) && !within(e, e.closest("section")))
      .map(e => e.outerHTML.slice(0, 80)),
    broken: [...page.querySelectorAll(".grid:not(.shaded) tr:first-child bdi")]
      .filter(e => e.getClientRects().length > 1).map(e => e.textContent),
    min_height: Math.min(...[...page.querySelectorAll("text, td")].map(e => box(e).height).filter(Boolean)),
  };
});
document.body.replaceChildren(JSON.stringify(results));
}</script>"""


def run_browser(run_command, tmp_path, name, *flags):
    disabled = "gpu", "quic", "background-networking", "component-update", "sync"
    flags += "--headless", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"
    flags += *(f"--disable-{feature}" for feature in disabled), *["--no-sandbox"] * (os.geteuid() == 0)
    return run_command(BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / name).as_uri()).out


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_report_escapes_names_and_fits_mobile_desktop_and_print_layouts(run_command, tmp_path, classes):
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=(500, 4)), rng.integers(3, size=500)
    values = x.sum(axis=1) + level + rng.normal(size=500)
    labels = CLASSES[np.digitize(values, [0, 2][: classes - 1])] if classes else 1e9 + 1e6 * values
    table = dict(zip(NUMERIC_NAMES, x.T * 1e5)) | {CATEGORY: np.array(LEVELS)[level], LABEL: labels}
    pd.DataFrame(table).to_csv(tmp_path / "rows.csv", index=False)
    run_command("sofia-fit", "rows.csv", "--label", LABEL, "--encoder", "none", "-o", "model", "--report", "page.html")

    page = (tmp_path / "page.html").read_text("utf-8")
    views = (page, 340), (page, 1200), (page.replace("@media print", "@media all"), 700)
    frames = (f'<iframe width={width} height=9000 srcdoc="{html.escape(text)}"></iframe>' for text, width in views)
    (tmp_path / "frames.html").write_text(FRAMES % "".join(frames), "utf-8")
    dom = run_browser(run_command, tmp_path, "frames.html", "--dump-dom")
    results = json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1]))
    names = [*NUMERIC_NAMES, CATEGORY, *LEVELS, LABEL, *CLASSES[:classes]]
    assert len(results) == 3
    for view in results:
        assert not {"script", "img", "b", "i", "plaintext"} & set(view["tags"])
        assert [name for name in names if name.replace("\u202e", r"\u202e") not in view["text"]] == []
        assert (view["overflow"], view["outside"], view["broken"]) == (0, [], [])
        assert view["min_height"] >= 8
