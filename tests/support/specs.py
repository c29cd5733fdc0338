"""Small specs for tests and benchmarks."""

import json
import subprocess
import sys

import yaml

from autotune.db.format import Coverage, Entry, Sheet
from autotune.model.device import Device
from autotune.spec.criteria import criteria_of
from autotune.spec.read import read_spec

ARGS = [
    {"name": "y", "role": "out", "dtype": "float32", "shape": ["n"]},
    {"name": "x", "role": "in", "dtype": "float32", "shape": ["n"]},
    {"name": "n", "dtype": "int32", "value": "n"},
]
# With BAD=1 the kernel is much faster, so a fault that goes unseen wins.
TEMPLATE = """
float triple(float value) {
    volatile float drag = value;
    for (int i = 0; i < 60 * !BAD; i++) drag *= 0.5f;
    return 3 * value;
}

kernel void scale(global float *y, global float *x, int n) {
    int i = get_global_id(0);
    %s
}
"""
RIGHT = "if (i < n) y[i] = triple(x[i]);"


def write_spec(
    folder, body=RIGHT, *, source=None, returns="3 * x", takes="x", python="", name="scale", **keys
):
    """A spec for y = 3x, with any of its parts replaced. A key set to None is left out."""
    (folder / f"{name}.cl").write_text(source or TEMPLATE % body)
    (folder / f"{name}.py").write_text(
        f"import numpy as np\n{python}\ndef reference({takes}):\n    return {returns}\n"
    )
    spec = {
        "source": f"{name}.cl",
        "kernel": "scale",
        "reference": f"{name}.py:reference",
        "sizes": [{"n": 20011}],
        "params": {"BAD": [0, 1], "LOCAL_X": [32]},
        "global": ["n"],
        "pad": True,
        "args": ARGS,
    } | keys
    path = folder / f"{name}.yaml"
    path.write_text(
        yaml.safe_dump({k: v for k, v in spec.items() if v is not None}, sort_keys=False)
    )
    return path


def write_quick_spec(folder, *body, **keys):
    """For a test that is not about other sizes. Small and large ones are half of a short run."""
    sizes = keys.get("sizes", [{"n": 20011}]) or [{}]
    lengths = [size.get("n") for size in sizes]
    if all(isinstance(n, int) and n < 400_000 for n in lengths):
        limits = "128 < " * (min(lengths) > 128) + "n < 400000"
        keys["constraints"] = [*(keys.get("constraints") or ()), limits]
    return write_spec(folder, *body, **keys)


def command(*words):
    return [sys.executable, "-m", "autotune", *map(str, words)]


def cli(*words, status=0, **options):
    """Run the real command. No input may end in a traceback."""
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_json(*words, **options):
    return json.loads(cli(*words, "--json", **options).stdout)


def entry(size, config, source="0", **fields):
    plain = Entry(
        size,
        "float32",
        source,
        config,
        1.0,
        0.01,
        config,
        2.0,
        2.0,
        (1.9, 2.1),
        config,
        (),
        "2027-01-01T00:00:00Z",
        "0.1.0",
    )
    return plain._replace(**fields)


def checked_entry(spec, size, config, **fields):
    """As a run leaves it: checked against today's reference, and probed up to 10,000."""
    read = read_spec(spec)
    probed = Coverage(dict.fromkeys(read.size_names, (0, 10000)), (1 << 20,) * len(read.arrays))
    return entry(
        size, config, read.version, **{"checked": criteria_of(read), "probed": probed} | fields
    )


def sheet(*entries, device=None, kernel="scale"):
    device = device or Device(device_name="Example GPU", driver_version="535.10")
    return Sheet(kernel, Device(**device.identity)).with_entries(entries)
