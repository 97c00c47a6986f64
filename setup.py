"""Only the list of packages: pyproject.toml cannot both discover them and add two from outside."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["shardtrain*"]), "shardtrain.configs", "shardtrain.recipes"]
)
