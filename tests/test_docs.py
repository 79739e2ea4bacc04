"""The code in the README and the docs, and the package as a user installs it."""

import re
import shutil
import subprocess
import sys
import types
import venv
from pathlib import Path

import pytest

import fe_slicing as fs
from fe_slicing.kernels._compiled import loops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


RUN_AS_ONE = [page for page in PAGES if code_of(page) and page.name != "recipes.md"]  # That has tests of its own.


@pytest.mark.filterwarnings("error::fe_slicing.SlicingWarning")
@pytest.mark.parametrize("page", RUN_AS_ONE, ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    code = "\n".join(code_of(page))
    assert "assert " in code, "a page's examples should show what holds"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    exec(compile(code, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_their_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in fs.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


@pytest.mark.parametrize("compiles", [True, False], ids=["as it is here", "with no compiler"])
def test_a_built_wheel_works_in_a_clean_environment(tmp_path, monkeypatch, compiles):
    shutil.copytree(ROOT / "fe_slicing", tmp_path / "source" / "fe_slicing", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    if not compiles:
        monkeypatch.setenv("CC", "no-such-compiler")
    # Without --wheel, the wheel is built from the source distribution, which must therefore be complete.
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "source"], check=True)
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", *tmp_path.glob("*.whl")], check=True)

    def run(code):
        return subprocess.run([python, "-I", "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)

    first = run(
        code_of(ROOT / "README.md")[1] + "from fe_slicing import *\nfs.check_slicer(fs.AxisSlicer(0), np.eye(3))"
    )
    assert (first.returncode, first.stderr) == (0, "")
    assert (run("import fe_slicing.kernels._loops").returncode == 0) == (compiles and loops is not None)
    assert list((tmp_path / "env").glob("lib/*/site-packages/fe_slicing/py.typed"))
    start = "import fe_slicing as fs, numpy as np; x = np.ones(4); tiled = fs.sliced(abs, fs.ConcatSlicer(2)); "
    for extra, code in {
        "zarr": "tiled.store('out.zarr', x)",
        "dask": "tiled.store('out.npy', x, client=1)",
        "plot": "fs.plot_plan(tiled.plan(x))",
        "polygons": "fs.sliced(abs, [fs.ConcatSlicer(2), fs.BoxUnslicer(format='xywhr')])(x)",
        "tensorflow": "fs.to_tensor(x, 'tf')",
    }.items():
        assert f'pip install ".[{extra}]"' in run(start + code).stderr
