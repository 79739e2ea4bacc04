"""Draw the figure in the README."""

from skimage import data

import fe_slicing as fs

photograph = data.retina()
windows = fs.SlidingSlicer((448, 448, -1), overlap=0.25, pad_mode="mirror")
fs.plot_plan(fs.sliced(abs, windows).plan(photograph), photograph).savefig("docs/plan.png", dpi=80)
