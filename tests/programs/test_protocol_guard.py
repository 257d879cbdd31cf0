"""scripts/check-protocol guards the released protocol, and nothing else."""

import shutil
import subprocess

import pytest
from programs import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("buf"), reason="buf is not installed")


@pytest.fixture
def check(tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/check-protocol", tmp_path / "scripts")

    def run(old, new, *flags):
        file = tmp_path / "proto/gpumemd/v1/bundle.proto"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        result = subprocess.run([script, *flags], capture_output=True, text=True, check=False)
        return "passed" if result.returncode == 0 else result.stdout + result.stderr

    return run


KEPT = "bool kept = 9;"


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        ("", "was deleted"),
        ("bool held = 9;", "changed name"),
        ("string kept = 9;", "changed type"),
        (f"{KEPT} bool isNew = 99;", "lower_snake_case"),
    ],
)
def test_a_break_cannot_be_recorded(check, new, complaint):
    assert complaint in check(KEPT, new, "--record")


def test_an_addition_is_guarded_once_it_is_released(check):
    assert check(KEPT, f"{KEPT} bool tried = 99;") == "passed"
    assert check("tried", "added", "--record") == "passed"
    assert "was deleted" in check("bool added = 99;", "")
