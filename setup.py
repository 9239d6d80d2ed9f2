"""Builds the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

extras = {key.removeprefix("extra_"): value.split() for key, value in settings.items() if key.startswith("extra_")}
extras["dev"] = [requirement for group in extras.values() for requirement in group]

setup(
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["diffpose", "diffpose.*"]),
    package_data={"diffpose": ["assets/*", "assets/*/*"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "papermill.engine": ["diffpose = diffpose.support.papermill_engine:Engine"],
    },
)
