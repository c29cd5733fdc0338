"""Faulty kernels. In each, BAD=1 is the fast, wrong config: (body, status, message, spec keys)."""

from tests.support.specs import ARGS, RIGHT

IN_PLACE = {
    "args": [ARGS[0] | {"role": "inout"}, *ARGS[1:]],
    "takes": "y, x",
    "returns": "y + 3 * x",
}
TINY = {"args": [ARGS[0], ARGS[1] | {"range": [1e-9, 2e-9]}, ARGS[2]]}
SYNC = "if (!BAD) barrier(CLK_LOCAL_MEM_FENCE);"

FAULTS = {
    "writes nothing": (
        "if (!BAD && i < n) y[i] = triple(x[i]);",
        "correctness",
        "never written",
        {},
    ),
    "drops the tail": ("if (i < n - BAD) y[i] = triple(x[i]);", "correctness", "never written", {}),
    "one NaN": (
        "if (i < n) y[i] = BAD && i == 11 ? NAN : triple(x[i]);",
        "correctness",
        "y[11] is nan",
        {},
    ),
    "one wrong element": (
        "if (i < n) y[i] = triple(x[i]) * (BAD && i == 777 ? 1.01f : 1);",
        "correctness",
        "y[777]",
        {},
    ),
    "tiny outputs": ("if (i < n) y[i] = triple(x[i]) * !BAD;", "correctness", "y[0] is 0", TINY),
    "overrun": (RIGHT + "if (BAD && !i) y[n] = 0;", "correctness", "out of bounds: y[", {}),
    "underrun": (
        RIGHT + "if (BAD && !i) y[i - 9] += 1;",
        "correctness",
        "out of bounds: y[-9]",
        {},
    ),
    "overrun of an input": (
        RIGHT + "if (BAD && !i) x[n + 3] = 1;",
        "correctness",
        "out of bounds: x[",
        {},
    ),
    "changes its input": (
        RIGHT + "if (BAD && i == 5) x[i] = 7;",
        "correctness",
        "changed an input: x[5]",
        {},
    ),
    "ignores what was there": (
        "if (i < n) y[i] = y[i] * !BAD + triple(x[i]);",
        "correctness",
        "y[0]",
        IN_PLACE,
    ),
    "does not compile": (RIGHT + "\n#if BAD\nnonsense;\n#endif", "compile", "nonsense", {}),
    "crashes": (RIGHT + "if (BAD) y[((long)n << 26) + i] = 0;", "runtime", "", {}),
    "too much local memory": (
        "local volatile float room[BAD ? 1 << 25 : 1]; if (n < 0) y[0] = room[-n];" + RIGHT,
        "constraints",
        "local memory",
        {},
    ),
    "race": (
        (
            "local float one; if (!get_local_id(0)) one = n > 0; "
            f"{SYNC} if (i < n) y[i] = triple(x[i]) * one;"
        ),
        "correctness",
        "race",
        {},
    ),
    "stray read": (
        "volatile float next = x[min(i, n - 1) + BAD];" + RIGHT,
        "correctness",
        "Invalid read",
        {},
    ),
    "hangs": (
        "while (BAD && ((volatile global float *)x)[0] < 2) {}" + RIGHT,
        "timeout",
        "launch took longer",
        {},
    ),
}
