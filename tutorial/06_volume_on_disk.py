# %% [markdown]
# # A volume on disk
#
# `store` reads an array from disk and writes the result to disk, block by block, so that neither is ever in memory
# whole. It keeps a journal, so a job that dies can be resumed, and it can hand the blocks to a Dask cluster.
#
# Dask's worker processes import the script that started them, so each cell that does something stands under
# `if __name__ == "__main__"`. That is true in a notebook too.

# %%
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from distributed import Client, LocalCluster
from scipy import ndimage

import fe_slicing as fs

blur = partial(ndimage.gaussian_filter, sigma=1, radius=4)
tiles = fs.HaloSlicer((32, 32, 32), halo=4)

# %% [markdown]
# ## The volume
#
# This one is small, so that we can check every result against blurring it whole. A memmap, an HDF5 dataset or a Dask
# array would serve as well as Zarr.

# %%
if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    volume = zarr.create_array(folder / "volume.zarr", shape=(192, 192, 192), chunks=(64, 64, 64), dtype="float32")
    volume[:] = np.random.default_rng(0).random(volume.shape, "float32")
    expected = blur(volume[:])
    plan = fs.sliced(blur, tiles).plan(volume)
    print(f"{volume.nbytes / 1e6:.0f} MB on disk: {plan}")

# %% [markdown]
# ## Kill it
#
# The job runs in a child process and prints a line for each piece. Halfway through it gets SIGKILL, which leaves it
# no chance to tidy up. `resume=True` starts a job as well as resuming one, so the command never has to change.

# %%
JOB = """
import time

import zarr
from scipy import ndimage

import fe_slicing as fs

def slow_blur(piece):
    print("piece", flush=True)
    time.sleep(0.01)
    return ndimage.gaussian_filter(piece, sigma=1, radius=4)

job = fs.sliced(slow_blur, fs.HaloSlicer((32, 32, 32), halo=4))
job.store("blurred.zarr", zarr.open_array("volume.zarr", mode="r"), memory="8MB", resume=True)
"""

if __name__ == "__main__":
    command = [sys.executable, "-c", JOB]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as child:
        for _ in range(len(plan) // 2):
            child.stdout.readline()
        child.kill()
    print(f"Killed by {signal.Signals(-child.returncode).name} after {len(plan) // 2} pieces")
    print("On disk:", sorted(path.name for path in folder.iterdir()))

# %% [markdown]
# ## Resume it
#
# The result gets its name only once it is complete, so nobody can take half a result for a whole one. A resumed job
# redoes the block that was under way, and those not yet begun. First it checks that the plan, the data and the model
# are the same as before, and refuses if they are not.

# %%
if __name__ == "__main__":
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    resumed = zarr.open_array(folder / "blurred.zarr", mode="r")
    print(f"Resumed, and ran {len(printed.splitlines())} of {len(plan)} pieces")
    print("On disk:", sorted(path.name for path in folder.iterdir()))
    print("Equal to blurring it whole:", np.array_equal(resumed[:], expected))

# %% [markdown]
# ## On a Dask cluster
#
# Pass a client. Each worker gets the model once, and reads and writes the storage itself, so on several machines the
# paths must be on storage that they share.

# %%
if __name__ == "__main__":
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Keeps the scheduler's status pages local too.
        ) as cluster,
        Client(cluster) as client,
    ):
        result = fs.sliced(blur, tiles).store(folder / "by_dask.zarr", volume, memory="8MB", client=client)
        print(f"On {len(client.nthreads())} workers, equal to blurring it whole:", np.array_equal(result[:], expected))
    scratch.cleanup()
