import json
import re

import jsonschema
import numpy as np
import pytest
import yaml

from autotune import paths
from autotune.errors import SpecError
from autotune.spec import args, read
from autotune.spec.read import read_spec
from tests.support.specs import ARGS, cli, write_spec


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "---\n" + text.replace("\n", "  \n\n") + "...\n",
        lambda text: text.replace("20000", "2e4"),
        lambda text: text.replace("20000", "20_000"),
        lambda text: text.replace("20000", "'20000.0'"),
        lambda text: text.replace("float32", "float").replace("int32", "int"),
        lambda text: text.replace("true", "Yes").replace("role: in", "role: IN"),
        lambda text: text.replace("scale.cl", ".\\scale.cl"),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    ],
)
def test_a_spec_as_people_type_it(tmp_path, retype):
    path = write_spec(tmp_path, sizes=[{"n": 20000}])
    clean = read_spec(path)
    path.write_bytes(retype(path.read_text()).encode())
    source = tmp_path / "scale.cl"
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    typed = read_spec(path)
    assert (typed.version, typed.sizes, typed.params) == (clean.version, clean.sizes, clean.params)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"constraint": []}, "unknown key 'constraint'; did you mean 'constraints'"),
        ({"global": ["N"]}, "global: 'N' has the unknown name 'N'; did you mean 'n'"),
        ({"global": None}, "'global' is missing"),
        ({"constraints": ["LOCAL_X > 1", "BAD > 5"]}, "removed by the constraint 'BAD > 5'"),
        ({"constraints": ["n % 2 == 0"]}, "the size n=20011 breaks the constraint 'n % 2 == 0'"),
        (
            {"sizes": [{"n": 10**12}], "args": [*ARGS[:2], ARGS[2] | {"dtype": "long"}]},
            "too large: the buffer y takes",
        ),
        ({"sizes": [{"n": 1.5}]}, "n must be a whole number"),
        ({"params": {"BAD": "0, 1"}}, "params.BAD: write a list"),
        ({"params": {"BAD": []}}, "params.BAD: list from 1"),
        ({"args": [ARGS[0] | {"dtype": "flaot"}]}, "args[0] (y).dtype: unknown type 'flaot'"),
        ({"args": [ARGS[0] | {"shape": ["n * (BAD + 1)"]}]}, "add a 'finish' step"),
        ({"source": None, "reference": "scale.py:refrence"}, "did you mean 'reference'"),
        ({"returns": "x[1:]"}, "y has shape (20010,), but its arg has (20011,)"),
        ({"returns": "1 / 0"}, "raised ZeroDivisionError"),
        ({"takes": "z"}, "takes the unknown 'z'"),
    ],
)
def test_a_bad_spec_names_the_file_the_field_and_the_mend(tmp_path, keys, message):
    path = write_spec(tmp_path, **keys)
    errors = cli("run", path, status=2).stderr
    assert message in errors and str(path) in errors


def test_a_repeated_key_is_refused(tmp_path):
    path = write_spec(tmp_path)
    path.write_text(path.read_text() + "pad: false\n")
    with pytest.raises(SpecError, match=r"line \d+: the key 'pad' is repeated"):
        read_spec(path)


def test_the_version_follows_what_changes_a_config_s_meaning(tmp_path):
    def version(header="1", **keys):
        (tmp_path / "inner.h").write_text(header)
        (tmp_path / "outer.h").write_text('#include "inner.h"\n#include "outer.h"')
        return read_spec(write_spec(tmp_path, **{"body": '\n#include "outer.h"'} | keys)).version

    same = [
        {"params": {"BAD": [1, 0, 2]}},
        {"sizes": [{"n": 5}]},
        {"constraints": ["BAD < 1"]},
        {"global": ["(n )"]},
    ]
    assert {version(**keys) for keys in same} == {version()}
    changed = [
        {},
        {"header": "2"},
        {"body": ";"},
        {"options": ["-w"]},
        {"pad": False},
        {"global": ["n + 1"]},
        {"defines": {"N": "n"}},
    ]
    assert len({version(**keys) for keys in changed}) == len(changed)


def test_the_schema_knows_each_key_and_accepts_the_bundled_specs():
    schema = json.loads(cli("schema").stdout)
    assert schema["properties"].keys() == set(read.KEYS)
    assert schema["properties"]["args"]["items"]["properties"].keys() == set(args.KEYS)
    for path in paths.bundled_specs().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(path.read_text()) | {"pad": "maybe"}, schema)


@pytest.mark.parametrize(
    ("values", "mentions", "flags"),
    [
        *[([word], "", False) for word in ("-FLT_MAX", "-INFINITY", "-DBL_MAX", "-M_PI_F", "-x")],
        *[([word], "P", False) for word in ("-alpha", "-fabs(x)", "-DELTA", "-w", "-x*2")],
        *[(["", word], "P", True) for word in ("-cl-mad-enable", "-O2", "-DX=1", "-DP", "--foo")],
        *[
            (["", word], "", True)
            for word in ("-w", "-Werror", "-fregister-allocation=32", "-Iinc")
        ],
    ],
)
def test_a_negated_name_is_a_value_and_not_a_flag(tmp_path, values, mentions, flags):
    path = write_spec(tmp_path, source=f"kernel DELTA w {mentions}", params={"P": values})
    assert ("P" in read_spec(path).flags) == flags
    if not mentions:
        assert read.is_flags(tuple(values)) == flags


MODES = {"params": {"MODE": ["a", "b"], "V": [2, "auto"]}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"constraints": ["MODE"]}, "constraints: 'MODE' gives the word 'a'; test it with =="),
        ({"constraints": ["'abc'"]}, "constraints: ''abc'' gives the word 'abc'"),
        ({"constraints": ["V"]}, "constraints: 'V' gives the word 'auto'"),
        ({"global": ["n if MODE == 'a' else MODE"]}, "gives the word 'b'; give a number"),
        ({"global": ["n / V"]}, "global: 'n / V' does arithmetic on a word"),
        ({"local": ["MODE"]}, "local: 'MODE' gives the word"),
        ({"args": [ARGS[0] | {"shape": ["'n'"]}]}, "(y).shape: ''n'' gives the word"),
        (
            {"global": ["cdiv(n", "2) * 2"]},
            "global: YAML split cdiv(n, 2) * 2 at a comma; quote it",
        ),
        ({"args": [ARGS[0] | {"shape": ["min(n", 3, "4)"]}]}, 'quote it: "min(n, 3, 4)"'),
        ({"defines": {"K": "min(n", "4)": None}}, 'quote it: "min(n, 4)"'),
    ],
)
def test_words_and_split_expressions_are_explained(tmp_path, keys, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        read_spec(write_spec(tmp_path, **MODES | keys))


@pytest.mark.parametrize(
    "keys",
    [{"local": ["1 if V == 'auto' else V"]}, {"local": ["V"], "constraints": ["V != 'auto'"]}],
)
def test_a_word_that_is_never_used_as_a_number_is_accepted(tmp_path, keys):
    assert read_spec(write_spec(tmp_path, **MODES | keys)).params["V"] == (2, "auto")


def test_values_from_python():
    data = {"kernel": "k", "global": ["n"], "args": ARGS, "sizes": [{"n": 1}]}

    def made(**keys):
        return read.make_spec(data | keys, "k", "k", None, "kernel", required=())

    values = made(params={"W": [np.int32(1), np.float32(0.5), np.True_, np.uint64(7)]}).params["W"]
    assert repr(values) == "(1, 0.5, 7)"
    with pytest.raises(SpecError, match="constraints: is a Python function; write it as text"):
        made(constraints=[lambda config: True])
