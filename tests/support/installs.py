"""Installs this repository's packages with pip, borrowing their dependencies from the tests' own environment."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement


def pip_install(*arguments, python=sys.executable):
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", *offline, *arguments], check=True)


def needed_by(requirements):
    """Returns by name the installed distributions that these requirements bring in."""
    found, pending = {}, [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, extra = pending.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            package = distribution(requirement.name)
            extras = requirement.extras | (set() if package.name in found else {""})
            found[package.name] = package
            pending += [(Requirement(text), extra) for text in package.requires or () for extra in extras]
    return found


class VirtualEnvironment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))

    def install(self, wheel):
        """Installs a wheel, and links in what it says it depends on and nothing else."""
        pip_install(wheel, python=self.python)
        [package] = self.packages.glob(f"{wheel.name.split('-')[0]}-*.dist-info")
        dependencies = needed_by(Distribution.at(package).requires)
        for dependency in dependencies.values():
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(dependency.locate_file(name))
        return dependencies

    def megabytes(self):
        files = (Path(folder, name) for folder, _, names in os.walk(self.packages, followlinks=True) for name in names)
        return sum(file.stat().st_size for file in files) / 1e6

    def run(self, program, *arguments, env=None, **options):
        command = [self.folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, env=env or {}, cwd=self.folder, capture_output=True, text=True, **options)
