import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.backend.bench.arrays import Data, Resident
from autotune.backend.bench.compare import mismatch, poison_for, tolerance_for
from autotune.backend.bench.scan import CLEAN, Scanner
from autotune.backend.opencl.pyopencl_driver import PyOpenCL
from autotune.model.failure import Failure
from autotune.model.plan import Slot

FLOATS = ("float16", "float32", "float64")


def verdict(got, want, **override):
    found = mismatch("y", got, want, tolerance_for(want, want.dtype.name, override))
    return found and found.message


@given(st.sampled_from(FLOATS), st.sampled_from([1e-9, 1e-2, 1, 1e3]), st.integers(0, 99))
def test_the_tolerance_follows_the_type_and_the_scale(dtype, scale, seed):
    scale = max(scale, 1e-2) if dtype == "float16" else scale
    want = (np.random.default_rng(seed).normal(size=500) * scale).astype(dtype)
    assert not verdict(np.nextafter(want, want * 2), want)
    assert verdict(np.zeros_like(want), want) and verdict(want * 1.01, want)
    for wrong in (np.nan, np.inf, want[seed] + scale / 10):
        assert f"y[{seed}]" in verdict(
            np.where(np.arange(500) == seed, wrong, want).astype(dtype), want
        )


def test_one_huge_element_hides_nothing_and_a_spec_can_loosen():
    want = np.array([1e12, 1, 2, 3], "f")
    assert "off by 0.5" in verdict(got := want + np.array([0, 0.5, 0, 0], "f"), want)
    assert not verdict(got, want, atol=0.6)


def test_integers_are_exact_and_expected_nans_match():
    assert verdict(np.array([2**62 + 1]), np.array([2**62]))
    special = np.array([np.nan, np.inf, -np.inf, 1], "f")
    assert not verdict(special, special) and verdict(-special, special)


@pytest.mark.parametrize(
    "want",
    [
        np.array([np.nan], "f"),
        np.array([1], "e"),
        np.array([255, 254], "B"),
        np.array([0xA5A5], "H"),
    ],
)
def test_poison_never_passes(want):
    poison = np.full(want.nbytes, poison_for(want), np.uint8).view(want.dtype)
    assert all(verdict(poison[at : at + 1], want[at : at + 1]) for at in range(want.size))


@pytest.fixture(scope="module")
def driver(queue):
    return PyOpenCL(queue)


@pytest.fixture(scope="module")
def scanner(driver):
    return Scanner(driver)


@given(
    dtype=st.sampled_from([*FLOATS, "int8", "int64"]),
    length=st.integers(1, 300),
    at=st.integers(-20, 320),
    value=st.sampled_from([0, 5, 1.00001, 1 + 1e-12, np.nan, np.inf]),
    special=st.sampled_from([1, np.nan, np.inf]),
)
def test_the_device_and_the_host_agree(driver, scanner, dtype, length, at, value, special):
    want = np.ones(length, dtype)
    want[::3] = special if dtype in FLOATS else 1
    tolerance = tolerance_for(want, dtype, {})
    array = Resident(
        driver, Slot("y", "out", dtype, (length,)), Data(None, want, tolerance, poison_for(want))
    )
    driver.write(array.memory, want)
    element = np.array([value if dtype in FLOATS else 5], dtype)
    driver.write(array.whole, element, array.guard + at * want.itemsize)
    array.scan(scanner)
    (chunk,) = scanner.results()
    inside = 0 <= at < length
    assert (chunk != CLEAN) == (not inside or bool(mismatch("y", array.read(), want, tolerance)))
    if chunk != CLEAN:
        with pytest.raises(Failure, match=rf"y\[{at}\]"):
            array.explain(chunk)
