"""Installs the package, and the .pth file that switches it on in every Python process."""

import os

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

PTH_FILE = "megatron_memfix.pth"


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel ignores build_lib: its root is the install command's folder.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(root)
        self.copy_file(PTH_FILE, os.path.join(root, PTH_FILE))


setup(
    packages=find_namespace_packages(include=["megatron_memfix", "megatron_memfix.*"], exclude=["*.__pycache__"]),
    py_modules=["megatron_memfix_plugin"],
    package_data={"": ["*.json", "py.typed"]},
    cmdclass={"build_py": BuildWithPth},
)
