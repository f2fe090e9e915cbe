import pytest

from tools.check import ptxas as check_ptxas

REPORT = """\
ptxas info    : Function properties for _Z9constantsIJLi24ELi240ELi3ELi16896EEEvv
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Function properties for _ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversal
    0 bytes stack frame, {spilled} bytes spill stores, 0 bytes spill loads
"""
ARGUMENTS = ["256x208:cooperative", "--include", "."]


@pytest.mark.parametrize(("spilled", "status"), [(0, 0), (512, 1)])
def test_a_spill_that_was_not_predicted_fails(monkeypatch, capsys, spilled, status):
    monkeypatch.setattr(check_ptxas, "compile_tile", lambda *_: REPORT.format(spilled=spilled))
    assert check_ptxas.main(ARGUMENTS) == status
    assert f"spills {spilled} bytes" in capsys.readouterr().out


def test_a_missing_compiler_is_bad_input(tmp_path, capsys):
    assert check_ptxas.main([*ARGUMENTS, "--nvcc", str(tmp_path / "nvcc")]) == 2
    assert "did not run" in capsys.readouterr().err
