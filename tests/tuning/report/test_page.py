from reports import (
    PageParser,
)
from support import call_cli


def test_single_run_page_is_self_contained(run):
    assert call_cli("report", run) == 0
    page = PageParser(run / "report/index.html")
    assert sum(source.startswith("data:image/png") for source in page.sources) == 2 * 5
    assert all(source.startswith("data:image/") for source in page.sources)
    assert 'rgb(220,20,60)"></i>person' in (run / "report/index.html").read_text("utf-8")
    assert "The scenes are generated" in page.text


def test_sweep_without_finished_runs_has_report(sweep):
    for path in sweep.glob("*/results.json"):
        path.unlink()
    assert call_cli("report", sweep) == 0
    assert "0 of 12 runs finished" in PageParser(sweep / "report/index.html").text
