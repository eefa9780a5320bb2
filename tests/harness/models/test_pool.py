"""Lazy loading of the libraries that model calls need."""

import os
import subprocess
import sys


def test_run_without_model_calls_does_not_import_model_libraries(write_refund_suite, tmp_path):
    code = f"""import sys, pathlib, proctor
out = pathlib.Path({str(tmp_path / "r/1")!r})
proctor.run({str(write_refund_suite())!r}, proctor.Options(agent="nop", sandbox="none", out=out))
print([name for name in ("proctor.utils.http_client", "genai_prices", "sqlite3") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert os.listdir(tmp_path / "r") == ["1"]
