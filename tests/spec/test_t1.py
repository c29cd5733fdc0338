import json
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from autotune.spec.read import read_spec
from tests.support.specs import cli, run_json

SOURCE = """kernel void add(global float *c, global const float *a, float b, int n) {
    for (int i = get_global_id(0) * tile, end = min(n, i + tile); i < end; i++) c[i] = a[i] + b + (tile == 4);
}"""


def write_t1(folder, **kernel):
    def vector(name, access, **fill):
        return {
            "Name": name,
            "Type": "float",
            "MemoryType": "Vector",
            "AccessType": access,
            "Size": 1024,
        } | fill

    (folder / "add.cl").write_text(SOURCE)
    params = {"block_size_x": "[16] + list(range(32, 65, 32))", "tile": "[2**i for i in range(3)]"}
    data = {
        "ConfigurationSpace": {
            "TuningParameters": [
                {"Name": name, "Type": "int", "Values": text} for name, text in params.items()
            ],
            "Conditions": [{"Parameters": list(params), "Expression": "block_size_x * tile <= 64"}],
        },
        "KernelSpecification": {
            "Language": "OpenCL",
            "KernelName": "add",
            "KernelFile": "add.cl",
            "GlobalSize": {"X": "1024 // tile"},
            "LocalSize": {"X": "block_size_x"},
            "Arguments": [
                vector("c", "WriteOnly", FillType="Constant", FillValue=0),
                vector("a", "ReadOnly", FillType="Generator", DataSource="i % 7"),
                {"Name": "b", "Type": "float", "MemoryType": "Scalar", "FillValue": 0.5},
                {"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": 1024},
            ],
        }
        | kernel,
    }
    (path := folder / "add.json").write_text(json.dumps(data, indent="\t"))
    return path


@pytest.mark.parametrize(
    "kernel",
    [
        {
            "ReferenceArguments": [
                {"Name": "want", "TargetName": "c", "FillType": "BinaryRaw", "DataSource": "c.bin"}
            ]
        },
        {"ProblemSize": [1024], "GridDivX": ["block_size_x", "tile"], "GlobalSize": {"X": "1"}},
        {"GlobalSizeType": "CUDA", "GlobalSize": {"X": "1024 // tile // block_size_x"}},
    ],
)
def test_a_t1_file_tunes_and_gives_t4_results(tmp_path, kernel):
    (np.arange(1024) % 7 + 0.5).astype("f").tofile(tmp_path / "c.bin")
    path, t4 = write_t1(tmp_path, **kernel), tmp_path / "t4.json"
    assert read_spec(path).params == {"block_size_x": (16, 32, 64), "tile": (1, 2, 4)}
    (result,) = run_json("run", path, "--strategy", "exhaustive", "--t4", t4)["results"]
    assert bool(result["notes"]) == ("ReferenceArguments" not in kernel)
    rows = json.loads(t4.read_text())["results"]
    assert sorted((row["configuration"]["tile"], row["invalidity"]) for row in rows) == [
        *[(1, "correct")] * 3,
        *[(2, "correct")] * 2,
        (4, "correctness"),
    ]


def test_t4_results_pass_kernel_tuner_s_schema(tmp_path):
    if not (package := find_spec("kernel_tuner")):
        pytest.skip("needs its schema: pip install --no-deps kernel_tuner")
    cli("run", write_t1(tmp_path), "--t4", tmp_path / "t4.json")
    schema = Path(package.origin).parent / "schema/T4/1.0.0/results-schema.json"
    jsonschema.validate(
        json.loads((tmp_path / "t4.json").read_text()), json.loads(schema.read_text())
    )


@pytest.mark.parametrize(
    ("kernel", "message"), [({"Language": "CUDA"}, "only OpenCL"), ({"LocalSize": 3}, "T1 schema")]
)
def test_other_t1_files_are_refused(tmp_path, kernel, message):
    assert message in cli("run", write_t1(tmp_path, **kernel), status=2).stderr


@pytest.mark.parametrize(
    ("stated", "earlier"), [("1024", ("44a3401f5a2abf36",)), ("1024 // tile", ()), ("unknown", ())]
)
def test_problem_size_alone_sets_the_grid(tmp_path, stated, earlier):
    spec = read_spec(write_t1(tmp_path, ProblemSize=[1024], GlobalSize={"X": stated}))
    assert [spec.steps[0].global_size[0]({"block_size_x": x}) for x in (16, 48)] == [1024, 1056]
    assert spec.earlier == earlier


@pytest.mark.parametrize(
    ("kind", "bound", "expected"),
    [
        ("float", 40, [0, 40]),
        ("float", -0.5, [-0.5, 0]),
        ("float", None, [0, 1]),
        ("int32", 8, [0, 8]),
        ("int32", 1.0, [0, 2]),
        ("uint8", 1000, [0, 256]),
    ],
)
def test_fill_value_bounds_random_data(tmp_path, kind, bound, expected):
    argument = {"Type": kind, "MemoryType": "Vector", "Size": 8, "FillType": "Random"}
    (arg,) = read_spec(write_t1(tmp_path, Arguments=[argument | {"FillValue": bound}])).args
    assert [part({}) for part in arg.range] == expected
