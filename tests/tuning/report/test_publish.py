import re
from xml.etree import ElementTree

from reports import (
    UNSAFE_NAME,
    PageParser,
    read_csv,
)
from support import ROOT, call_cli


def test_all_files_are_linked_and_names_are_escaped(sweep, tmp_path, capsys, figures):
    assert call_cli("report", sweep, "--out", tmp_path / "elsewhere") == 0
    assert UNSAFE_NAME in capsys.readouterr().out
    page = PageParser(tmp_path / "elsewhere/index.html")
    assert UNSAFE_NAME in page.text
    assert "script" not in page.tags
    assert f"'{UNSAFE_NAME}" in read_csv(tmp_path / "elsewhere/summary.csv")[0]
    latex = (tmp_path / "elsewhere/tables.tex").read_text().replace(r"\allowbreak{}", "")
    assert r"\$x\_\$ 100\% \textbackslash{}input\{a\} {[}bold{]}" in latex
    svg = ElementTree.parse(tmp_path / "elsewhere/figures/gains.svg").getroot()
    assert re.search(r"=1\+1 <scr.*….* \[bold\]", "".join(svg.itertext()))
    assert not [node for node in svg.iter() if node.tag.endswith("script")]

    output_directory = tmp_path / "elsewhere"
    written = {
        p.relative_to(output_directory).as_posix()
        for p in output_directory.rglob("*.*")
        if p.name[0] != "."
    }
    assert page.links == written - {"index.html"}
    names = {"seeds", "gains", "curves", "class-iou", "class-reward", "class-forgetting", "ranks"}
    assert {path.stem for path in output_directory.glob("figures/*.svg")} == names
    assert all(
        (output_directory / f"figures/{n}.pdf").read_bytes().startswith(b"%PDF") for n in names
    )
    assert all(
        name in (ROOT / "docs/reports.md").read_text() for name in written if "/" not in name
    )


def test_user_files_are_not_overwritten(run, tmp_path, capsys):
    (tmp_path / "figures").mkdir()
    for name in ("tables.tex", "index.html", "figures/user.pdf"):
        (tmp_path / name).write_text("user content")
    assert call_cli("report", run, "--out", tmp_path) == 2
    assert "tables.tex" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["user content"] * 3
    # A report of format 1 has no manifest, and is recognised by the page's title.
    (tmp_path / "index.html").write_text("<!doctype html><title>Squall: run</title>")
    assert call_cli("report", run, "--out", tmp_path) == 0
    assert (tmp_path / "figures/user.pdf").exists()


def test_stale_figures_are_removed(run, sweep):
    assert call_cli("report", sweep) == 0
    assert (sweep / "report/figures/gains.pdf").exists()
    assert call_cli("report", run, "--out", sweep / "report") == 0
    assert not (sweep / "report/figures/gains.pdf").exists()
