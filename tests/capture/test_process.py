import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="watching a program works only on Linux")
@pytest.mark.parametrize("given", [{}, {"LC_CTYPE": "C"}])
def test_the_program_gets_the_callers_locale(given):
    script = (
        f"import os, sys; sys.path[:] = {sys.path}; from autotune.capture import process\n"
        "process.run(['env'], {}); process.become(['env'], os.environ)"
    )
    env = {"LANG": "C"} | given
    shown = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert sorted(shown.split()) == sorted(f"{name}={value}" for name, value in [*env.items()] * 2)
