"""Runs a line in this system's shell, with a `tandem` on the path that only says how it was called."""

import json
import os
import subprocess

from pip._vendor.distlib.scripts import ScriptMaker

PROGRAM = """\
import json, os, sys
def main():
    print(json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ)}))
"""


def run_in_shell(line, folder, **variables):
    (folder / "stand_in.py").write_text(PROGRAM, encoding="utf-8")
    maker = ScriptMaker(None, str(folder))  # as pip makes the real one, which on Windows is an .exe
    maker.variants, maker.set_mode = {""}, True
    maker.make("tandem = stand_in:main")
    variables |= {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(folder)}
    env = os.environ | variables
    return json.loads(subprocess.run(line, shell=True, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout)
