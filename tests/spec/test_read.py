import json
import re
from contextlib import nullcontext
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

from autotune import paths
from autotune.errors import SpecError
from autotune.spec.options import flag_words
from autotune.spec.read import make_spec, read_spec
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
        ({"params": {"BAD": ["0 1"]}}, "params.BAD: '0 1' is one value, as a comma is missing"),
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


@pytest.fixture(scope="module")
def schema():
    return json.loads(cli("schema").stdout)


def test_the_schema_accepts_the_bundled_specs(schema):
    for path in paths.bundled_specs().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)


def test_each_key_is_described_in_the_schema_and_in_the_docs(schema):
    docs = (Path(__file__).parents[2] / "docs/spec.md").read_text()
    keys = schema["properties"] | schema["properties"]["args"]["items"]["properties"]
    for key, rules in keys.items():
        assert rules["description"] and re.search(rf"`{key}`|\b{key}: ", docs)


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({"global": "n", "sizes": {"n": "2 ** 4"}, "options": "-w", "params": {"BAD": 0}}, True),
        ({"args": [*ARGS, {"name": "s", "sampler": True}], "tolerance": {"rtol": 1}}, True),
        ({"args": [*ARGS, {"name": "a", "dtype": "float"}]}, False),
        ({"defines": {"K": True}}, True),
        ({"pad": "maybe"}, False),
        ({"paddding": True}, False),
        ({"kernel": None}, False),
        ({"global": [1, 1, 1, 1]}, False),
        ({"params": {"BAD": []}}, False),
        ({"reference": "scale.py"}, False),
        ({"hints": {"priority": "urgent"}}, False),
        ({"args": [ARGS[0], ARGS[1] | {"range": [1]}]}, False),
        ({"args": [*ARGS, {"name": "s", "sampler": {"filter": "cubic"}}]}, False),
    ],
)
def test_the_schema_and_the_reader_agree(tmp_path, schema, keys, valid):
    path = write_spec(tmp_path, **keys)
    assert (
        jsonschema.Draft202012Validator(schema).is_valid(yaml.safe_load(path.read_text())) == valid
    )
    with nullcontext() if valid else pytest.raises(SpecError):
        read_spec(path)


@pytest.mark.parametrize(
    ("items", "options"),
    [
        (["-DA=1 -DB=2 -w"], ["-DA=1", "-DB=2", "-w"]),
        (["-D", "A=1 -D B -U C -x cl"], ["-DA=1", "-DB", "-U", "C", "-x", "cl"]),
        (["-DQ=(1 + 2)"], ['-DQ="(1 + 2)"']),
        (['-DQ="(1 + 2)"', "'-DR=a -b'"], ['-DQ="(1 + 2)"', '-DR="a -b"']),
        (["-D Q=(a -b) - 1 -DR=2"], ['-DQ="(a -b) - 1"', "-DR=2"]),
        (["-DT=unsigned int -cl-mad-enable"], ['-DT="unsigned int"', "-cl-mad-enable"]),
        (["-DF(a, b)=a + b"], ['-DF(a, b)="a + b"']),
        (["-DOPEN=( -DCLOSE=)"], ["-DOPEN=(", "-DCLOSE=)"]),
        (['-DTWO="1 + 1"', "-D 'SUM=(a + b)'"], ['-DTWO="1 + 1"', '-DSUM="(a + b)"']),
    ],
)
def test_an_option_may_hold_spaces_and_an_item_several_options(tmp_path, items, options):
    assert list(read_spec(write_spec(tmp_path, options=items)).options) == options


@pytest.mark.parametrize(
    "keys",
    [
        {"options": ["-I", "in  c"]},
        {"options": ["-Iin  c"]},
        {"options": ['-I"in  c"']},
        {"options": ["-isystem in  c"]},
        {"options": ["-include in  c/z.h"]},
        {"params": {"P": ["-I in  c"]}},
    ],
)
def test_a_path_with_spaces_is_followed_and_never_reaches_the_driver(tmp_path, keys):
    (tmp_path / "in  c").mkdir()
    (tmp_path / "in  c/z.h").write_text("int found;")
    spec = read_spec(write_spec(tmp_path, '\n#include "z.h"\n', **keys))
    assert "int found;" in spec.source
    assert not [*spec.options, *flag_words(spec.params.get("P", [""])[0])]


def test_a_flags_param_s_macro_may_hold_spaces():
    assert flag_words("-DQ=(1 + 2) -w") == ['-DQ="(1 + 2)"', "-w"]


@pytest.mark.parametrize(
    "keys",
    [
        *({"options": [item]} for item in ("-DA=1 B=2", "-DA B", "-DQ=a + b -c", '-DQ="a')),
        {"options": ["-DQ=1", "+ 2"]},
        {"params": {"P": ["", "-DA=1 B=2"]}},
    ],
)
def test_an_ambiguous_option_is_refused(tmp_path, keys):
    with pytest.raises(SpecError, match=r"(options|params\.P): .*quote"):
        read_spec(write_spec(tmp_path, **keys))


@pytest.mark.parametrize("value", ["0 1", "1 -1", "0.5f  1e-3", "0x10 0x20", "true false"])
def test_a_lost_comma_is_named(tmp_path, value):
    with pytest.raises(SpecError, match="a comma is missing"):
        read_spec(write_spec(tmp_path, params={"P": [4, value]}))


def test_a_value_may_be_several_words(tmp_path):
    values = ("unsigned int", "1 - 1", "2 * N", "1 << 4")
    assert read_spec(write_spec(tmp_path, params={"P": [*values]})).params["P"] == values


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
        return make_spec(data | keys, "k", "k", None, "kernel")

    values = made(params={"W": [np.int32(1), np.float32(0.5), np.True_, np.uint64(7)]}).params["W"]
    assert repr(values) == "(1, 0.5, 7)"
    assert made(params={"W": np.arange(3)}).params["W"] == (0, 1, 2)
    with pytest.raises(SpecError, match="constraints: is a Python function; write it as text"):
        made(constraints=[lambda config: True])
