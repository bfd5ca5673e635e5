"""Check that setup.cfg can be installed with no compiler. It needs uv, and installs nothing.

Every Python that `python_requires` admits must find wheels on Linux, macOS and Windows, and the
floors must be releases that fit together. `--floors` prints those, one to a line.
"""

import configparser
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc")


def lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line]


def resolves(what: str, requirements: list[str], python: str, platform: str) -> bool:
    options = ("--only-binary", ":all:", "--python-version", python, "--python-platform", platform)
    result = subprocess.run(
        [sys.executable, "-m", "uv", "pip", "compile", "--quiet", *options, "-"],
        input="\n".join(requirements),
        text=True,
        capture_output=True,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        check=False,
    )
    if result.returncode:
        print(f"{what} have no wheels for Python {python} on {platform}:\n{result.stderr}")
    return not result.returncode


def main() -> None:
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).resolve().parents[1] / "setup.cfg")
    required = lines(setup["options"]["install_requires"])
    export = lines(setup["options.extras_require"]["export"])
    floors = ["==".join(re.split("[>=,;]+", each)[:2]) for each in required + export]
    if sys.argv[1:] == ["--floors"]:
        print("\n".join(floors))
        return
    first, end = map(int, re.findall(r"3\.(\d+)", setup["options"]["python_requires"]))
    pythons = [f"3.{minor}" for minor in range(first, end)]
    checks = [("The floors", floors, pythons[0], PLATFORMS[0])]
    checks += [("The ranges", required, python, where) for python in pythons for where in PLATFORMS]
    with ThreadPoolExecutor(4) as pool:  # Each mostly waits for the package index.
        results = list(pool.map(lambda check: resolves(*check), checks))
    if failed := results.count(False):
        sys.exit(f"{failed} of {len(checks)} installs would need a compiler, or cannot be made.")
    print(f"Python {pythons[0]} to {pythons[-1]} can install from wheels.")


if __name__ == "__main__":
    main()
