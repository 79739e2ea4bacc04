import re
import subprocess
import sys
from pathlib import Path

from PIL import Image
from skimage import data

DEMO = [sys.executable, Path(__file__).parents[1] / "examples" / "denoise.py"]


def test_the_demo_denoises_a_users_own_picture(tmp_path):
    Image.fromarray(data.camera()[:90, :150]).save(tmp_path / "my photo.png")
    command = [*DEMO, tmp_path / "my photo.png", "--steps", "25", "--out", tmp_path / "out.png"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    printed = done.stdout
    assert "SlicingWarning" not in done.stderr
    assert float(re.search(r"gain (\S+) dB", printed)[1]) > 3
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.size == (300, 90)
