"""Tests of tools/check/triton_tests.py."""

import shutil

import pytest

from tools.check import triton_tests


@pytest.mark.parametrize("archive_format", [None, "gztar", "zip"])
def test_the_test_file_is_found_in_a_checkout_or_an_archive(tmp_path, archive_format):
    source = tmp_path / "checkout"
    path = source / "triton-3.9.0/python" / triton_tests.TEST_FILE
    path.parent.mkdir(parents=True)
    path.write_bytes(b"# tests")
    if archive_format:
        source = tmp_path / shutil.make_archive(str(source), archive_format, source)
    assert triton_tests.read_tests(source) == triton_tests.read_tests(path) == b"# tests"


def test_a_source_without_the_tests_is_refused(tmp_path, capsys):
    assert triton_tests.main([str(tmp_path)]) == 2
    assert "does not contain" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tritons", "ours", "decorated", "status"),
    [
        ("passed", "passed", True, 0),
        ("passed", "failed", True, 1),
        ("passed", "skipped", True, 1),
        ("failed", "failed", True, 2),
        ("passed", "passed", False, 2),
    ],
)
def test_the_exit_status_compares_the_two_runs(tritons, ours, decorated, status):
    heurcache = {"test_a": {"outcome": ours, "decorated": decorated}}
    assert triton_tests.report({"test_a": {"outcome": tritons}}, heurcache) == status
