"""Builds the compiled loops. Where that fails, the package installs without them, and is slower."""

from setuptools import Extension, setup

SOURCES = "fe_slicing/kernels/c"

setup(
    ext_modules=[
        Extension(
            "fe_slicing.kernels._loops",
            [f"{SOURCES}/{name}.c" for name in ("module", "planes", "threads", "walk", "windows")],
            depends=[f"{SOURCES}/loops.h"],
            # Without contraction, every processor rounds as NumPy does.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            optional=True,
        )
    ]
)
