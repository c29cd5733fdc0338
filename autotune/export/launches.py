"""The C that walks a spec's steps for one config: to test it, and to fill in one launch."""

from collections.abc import Iterator, Mapping, Sequence

from autotune.export.c import Printer, literal
from autotune.model.plan import Role
from autotune.spec.expr import Expr
from autotune.spec.loops import Block, InEachRound
from autotune.spec.model import Loop, Stage
from autotune.spec.planner import Planner
from autotune.spec.recipe import fits, nbytes, offset


class Walk:
    """`places` has the C for each name of an expression but the counters."""

    def __init__(self, planner: Planner, printer: Printer, places: Mapping[str, str]) -> None:
        self._planner, self._printer = planner, printer
        counters = dict.fromkeys(loop.counter for s in planner.spec.steps for loop in s.loops)
        self._places = {**places, **{name: f"turn[{at}]" for at, name in enumerate(counters)}}
        self.counters = len(counters)

    def _code(self, part: Expr | str) -> str:
        tree = (self._planner.expr(part) if isinstance(part, str) else part).tree
        return self._printer.code(tree, self._places)

    def _for(self, loop: Loop, goes_on: str) -> str:
        turn = self._places[loop.counter]
        return f"for ({turn} = 0; {goes_on} && {turn} < {self._code(loop.count)}; {turn}++)"

    def tests(self) -> Iterator[str]:
        """Statements that clear `valid` if a rule is broken."""
        for _, rule in self._planner.rules:
            loops, test = (rule.loops, rule.rule) if isinstance(rule, InEachRound) else ([], rule)
            heads = "".join(f"{self._for(loop, 'valid')} " for loop in loops)
            yield f"{heads}valid = valid && autotuner_true({self._code(test)});"

    def launches(self, blocks: Sequence[Block]) -> Iterator[str]:
        """Statements that count the launches, and fill in the one at `step`. Each is tested."""
        for block in blocks:
            if isinstance(block, int):
                yield from self._launch(block)
            else:
                yield f"{self._for(block[0], 'valid')} {{"
                yield from (f"    {line}" for line in self.launches(block[1]))
                yield "}"

    def _launch(self, at: int) -> Iterator[str]:
        spec = self._planner.spec
        stage = spec.steps[at]
        yield f"if ({f'autotuner_true({self._code(stage.when)})' if stage.when else 1}) {{"
        # The call for the first launch tests them all, so that none fails after others have run.
        yield "    if ((at = autotuner_next(launch, step ? NULL : &other_launch, step, &valid))) {"
        yield from (f"        {line}" for line in self._fields(at))
        yield "    }"
        yield from (f"    {flag} = '0';" for flag in self._flags(stage).values())
        yield "}"

    def _flags(self, stage: Stage) -> dict[str, str]:
        """For each of its buffers, whether that has yet to be cleared."""
        spec = self._planner.spec
        names = {arg.name for arg in spec.buffers} & {*stage.args}
        return {a.name: f"cleared[{at}]" for at, a in enumerate(spec.args) if a.name in names}

    def _fields(self, at: int) -> Iterator[str]:
        spec, code = self._planner.spec, self._code
        stage, sizes = spec.steps[at], self._planner.recipe.steps[at]._asdict()
        yield f"at->kernel = {literal(stage.kernel)}, at->dimensions = {len(stage.global_size)};"
        yield f"at->arg_count = {len(stage.args)};"
        fields = {f"{f}[{n}]": text for f, texts in sizes.items() for n, text in enumerate(texts)}
        for n, arg in enumerate(spec.args_of(stage)):
            fields[f"arg_bytes[{n}]"] = nbytes(spec, arg)
            fields |= {f"arg_offset[{n}]": offset(spec, arg)} if arg.offset else {}
            yield f"at->arg_name[{n}] = {literal(arg.same_as or arg.name)};"
            yield from (f"valid = valid && {code(t)} != 0;" for t in fits(spec, arg) if t != "1")
            if arg.role == Role.SCALAR and len(arg.value) == 1 and arg.struct is None:
                yield f"at->arg_value[{n}] = {code(arg.value[0])};"
            if flag := self._flags(stage).get(arg.name):
                yield f"at->arg_cleared[{n}] = {flag} == '1';"
        for field, text in fields.items():
            yield f"valid = valid && autotuner_size(&at->{field}, {code(text)});"
