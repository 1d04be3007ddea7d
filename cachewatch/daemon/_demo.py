"""The jobs that `cachewatch serve --demo` shows at work, written as a plugin would be."""

from pathlib import Path

import trio

from cachewatch import juju
from cachewatch.control import Control
from cachewatch.control.jobs import Job, JobContext

from ._control import ConfiguredControl
from ._state_dir import STORE_FILE_NAME


def demo_control(state_dir: Path | None) -> ConfiguredControl:
    control = Control(capacity={"slots": 4})
    setup(control)
    return ConfiguredControl(control, state_dir and state_dir / STORE_FILE_NAME)


def setup(control: Control) -> None:
    control.pool("/urgent", {"slots": {"reservation": 1, "static": True}})
    control.pool("/routine", {"slots": {"limit": 2}})

    @control.handler("page", pool="/urgent", priority=10)
    async def page(job: Job, context: JobContext) -> str:
        context.report("calling whoever is on duty")
        await trio.sleep(3)
        return f"paged about {job.subject}"

    @control.handler("inspect", pool="/routine")
    async def inspect(job: Job, context: JobContext) -> str:
        await context.cache.ready()
        name = job.input["name"] if isinstance(job.input, dict) and "name" in job.input else job.subject
        units = [unit for unit in context.cache.list(juju.Unit) if name in (unit.application, unit.name)]
        for unit in units:
            context.report(f"inspecting {unit.name}", total=len(units))
            await trio.sleep(2)
            status = unit.workload_status.current
            context.item_done(warning=f"{unit.name} is {status}" if status in ("blocked", "error") else None)
        return f"inspected {', '.join(unit.name for unit in units) or 'nothing'}"

    control.trigger("unit", where="workload_status.current=error", action="page", name="unit-failed")
    control.trigger("unit", where="workload_status.current=maintenance", action="inspect", name="unit-installing")
    control.trigger("application", action="inspect", name="application-deployed")
