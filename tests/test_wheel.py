import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT, TINY, write_config

LAYERS = "agents", "envs", "trainers", "tuning"


@pytest.mark.slow
def test_wheel_contains_every_file_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, source / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source) for path in source.glob("*/**/*.*")}
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.relative_to(site / "squall") for path in site.glob("squall/**/*.*")} == expected
    config = write_config(tmp_path / "tiny.yaml", TINY)
    code = (
        "import squall.tuning.cli as cli; print(cli.__file__);"
        f"exit(cli.main(['train', {str(config)!r}, '--out', 'run']) or cli.main(['report', 'run']))"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert output.decode().startswith(str(site))
    assert (tmp_path / "run/report/index.html").exists()
