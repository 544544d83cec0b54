"""For tools that still look for this file. Everything is declared in pyproject.toml, and nothing is compiled."""

from setuptools import setup

setup()
