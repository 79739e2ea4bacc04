import subprocess
import sys

SUITES = (
    "layers",
    "decoding",
    "streams",
    "patches",
    "windows",
    "tiles",
    "masks",
    "resampling",
    "heap",
    "frameworks",
    "scaling",
    "workers",
    "bounding",
    "batching",
    "training",
    "ranks",
    "reading",
    "storing",
    "objects",
    "shapes",
    "mosaic",
)

if unknown := set(sys.argv[1:]) - {*SUITES, "gpu"}:
    sys.exit(f"Unknown benchmark {sorted(unknown)}. Choose from {[*SUITES, 'gpu']}.")
for suite in sys.argv[1:] or SUITES:
    print(f"\n## {suite}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
