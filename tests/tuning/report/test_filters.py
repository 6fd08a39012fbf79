import pytest

from reports import PageParser, filter_rows, read_csv
from squall.tuning.report.filters import parse_selector
from support import call_cli


def read_seed_counts(sweep, *options):
    assert call_cli("report", sweep, *options) == 0
    return {row["settings"]: int(row["seeds"]) for row in read_csv(sweep / "report/summary.csv")}


def test_only_accepts_any_listed_value_of_every_key(factorial_sweep):
    options = "--only", "seed=0,seed=2", "--only", "agent=heuscm"
    assert read_seed_counts(factorial_sweep, *options) == {
        "retention=none, agent=heuscm": 2,
        "retention=squall, agent=heuscm": 2,
    }
    text = PageParser(factorial_sweep / "report/index.html").text
    assert "8 more runs are omitted by --only seed=0,seed=2 --only agent=heuscm." in text


def test_exclude_omits_runs_with_all_listed_values(factorial_sweep):
    options = "--exclude", "retention=none, agent=heuscm", "--exclude", "seed=1"
    assert read_seed_counts(factorial_sweep, *options) == {
        "retention=none, agent=none": 2,
        "retention=squall, agent=none": 2,
        "retention=squall, agent=heuscm": 2,
    }


def test_names_replace_settings_in_every_output(factorial_sweep):
    names = {"agent=heuscm": "HeuSCM", "agent=heuscm,retention=squall": "Ours", "agent=none": ""}
    options = [word for pair in names.items() for word in ("--name", *pair)]
    counts = read_seed_counts(
        factorial_sweep, *options, "--baseline", "retention=squall,agent=none"
    )
    assert list(counts) == ["retention=none", "retention=none, HeuSCM", "retention=squall", "Ours"]
    report = factorial_sweep / "report"
    assert filter_rows(report / "effects.csv", effect="HeuSCM vs none, with retention=squall")
    assert "\nOurs & 3 &" in (report / "tables.tex").read_text()


def test_values_match_as_numbers_and_may_contain_commas():
    runs = [{"rate": "0.0001", "start": "a,b.pt"}]
    assert parse_selector("--only", "start=a,b.pt,rate=1e-4", runs) == set(runs[0].items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "heuscm"], "--only: expected KEY=VALUE"),
        (["--only", "agnet=none"], "did you mean 'agent'"),
        (["--exclude", "agent=heusc"], "did you mean 'heuscm'"),
        (["--only", "seed=0", "--exclude", "seed=0"], "no run matches --only seed=0 --exclude"),
        (["--name", "agent=none", "A", "--name", "agent=heuscm", "A"], "the same name"),
    ],
)
def test_invalid_option_exits_with_code_2(factorial_sweep, capsys, options, message):
    assert call_cli("report", factorial_sweep, *options) == 2
    assert message in capsys.readouterr().err
    assert not (factorial_sweep / "report").exists()
