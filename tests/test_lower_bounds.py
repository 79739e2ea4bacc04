"""The core, Zarr, Dask and rasterio, at their oldest versions. `make test-bounds` does the frameworks."""

import re
import shutil
import signal
import subprocess
import tomllib
import venv

import pytest

from tests.store import job
from tests.test_docs import PAGES, ROOT, code_of
from tests.test_tutorials import STRICT

ON_A_CLUSTER = """
import dask.array, distributed, zarr
from job import *

expected, tiled = fs.sliced(model, SLICER)(X), fs.sliced(lambda piece: piece.cumsum(0), SLICER)
assert np.allclose(tiled.store("out.zarr", X, resume=True)[...], expected, atol=1e-5)
assert np.allclose(tiled.store("out.npy", X), expected, atol=1e-5)
stored = zarr.create_array("in.zarr", data=X, chunks=(32, 32))
local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
    with distributed.Client(cluster, set_as_default=False) as client:
        for x in (stored, dask.array.from_array(stored)):
            assert np.allclose(tiled.store("out.zarr", x, client=client, overwrite=True)[...], expected, atol=1e-5)
try:
    tiled.store(stored, dask.array.from_array(stored) + 1)
except fs.SlicingError as error:
    print(error)
"""


def test_the_frameworks_are_pinned_to_their_lower_bounds():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    pins = {bound.replace(">=", "==") for extra in ("torch", "tensorflow", "jax") for bound in extras[extra]}
    assert len(pins) == 4 and pins <= set((ROOT / "requirements" / "bounds.txt").read_text().splitlines())


@pytest.mark.timeout(900)
def test_the_oldest_versions(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        *(r for extra in ("zarr", "dask", "geotiff") for r in project["optional-dependencies"][extra]),
    ]
    assert all(re.fullmatch(r"\S+>=[\d.]+", requirement) for requirement in wanted)
    shutil.copytree(ROOT / "fe_slicing", tmp_path / "source" / "fe_slicing", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    pins = [requirement.replace(">=", "==") for requirement in wanted]
    subprocess.run([python, "-m", "pip", "install", "-q", *pins, tmp_path / "source"], check=True)

    def run(code):
        done = subprocess.run([python, "-c", f"{STRICT}\n{code}"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pages = {page.name: "\n".join(code_of(page)) for page in PAGES if code_of(page)}
    pages["README.md"] = code_of(ROOT / "README.md")[1]  # The first example needs torch.
    pages = {name: code for name, code in pages.items() if not re.search("(import|from) (torch|scipy|monai)", code)}
    assert {"README.md", "slicers.md", "storing.md", "plugins.md"} <= pages.keys()
    for code in pages.values():
        run(code)
    shutil.copy(job.__file__, tmp_path)
    with subprocess.Popen([python, "job.py", "out.zarr", "0.01"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        for _ in range(150):
            process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    for chunk in tmp_path.glob("out.zarr.partial/data*/c/0/*"):
        chunk.write_bytes(b"torn")
    assert "would be written over the input" in run(ON_A_CLUSTER)
