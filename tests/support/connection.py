"""A connection to no device, for a spec whose params say how each config behaves."""

from concurrent.futures import Future
from types import SimpleNamespace

from autotune.backend import protocol as p
from autotune.backend.connection import Connection, Pool
from autotune.model.device import Device


def options_of(task):
    return dict(option[2:].split("=") for option in task.plan.options)


class FakeConnection(Connection):
    """A config takes `MS` milliseconds. `fault(request, options, pool)` may give a `Failure`."""

    def __init__(self, fault=lambda request, options, pool: None):
        nothing = dict.fromkeys(("stop", "drop", "close"), lambda *_, **__: None)
        link = SimpleNamespace(remote="", machine=p.Machine(2, 1 << 34, "", ""), **nothing)
        super().__init__(link, device=Device(device_name="Example GPU", driver_version="1"))
        self.fault = fault

    def submit(self, request, data=None, pool=Pool.RUN, **deadlines):
        future, configs = Future(), [options_of(task) for task in request.tasks]
        configs = configs[:1] if isinstance(request, p.Check) else configs
        failures = (self.fault(request, options, pool) for options in configs)
        if failure := next(filter(None, failures), None):
            future.set_exception(failure)
        else:
            future.set_result(self.reply(request, [float(options["MS"]) for options in configs]))
        return future

    def reply(self, request, times):
        match request:
            case p.Build():
                return p.Built((), 1.0)
            case p.Check():
                return p.Checked(0.0, 1.0, None, times[0], 1.0)
            case p.Rounds():
                return tuple((ms,) * request.count for ms in times)
            case p.MeasureOverhead():
                return p.Overhead(0.01, True)
