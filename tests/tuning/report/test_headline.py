from reports import PageParser
from support import call_cli

HEADLINE = [
    "Best setting by mean mIoU: retention=squall, agent=heuscm, with mean mIoU 55.0, "
    "forgetting -17.5 (unadapted: mean mIoU 20.0).",
    "Against the runner-up, retention=squall, agent=none: +7.0 [+4.5, +9.5], better.",
    "Against the baseline, retention=none, agent=none: +17.0 [+14.5, +19.5], better.",
]


def test_report_starts_with_the_best_setting(factorial_sweep, capsys):
    assert call_cli("report", factorial_sweep) == 0
    assert capsys.readouterr().out.splitlines()[1:4] == HEADLINE
    text = PageParser(factorial_sweep / "report/index.html").text
    assert text.index("\n".join(HEADLINE)) < text.index("12 of 12 runs finished")
