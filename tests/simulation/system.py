"""What every simulated system has: processes that crash, faults at random, and a time to heal."""

import contextlib
import random

import trio

from cachewatch import NotReady
from cachewatch.tasks import open_background

from . import checks
from .checks import require
from .history import Historian
from .world import UNDECODABLE

STEPS = 20
#: The seconds that a system has to converge once its faults have ended.
HEALING = 9


class Process:
    """Runs again after each crash, which leaves its state directory as it was at that moment."""

    def __init__(self, name, main, max_age, directory):
        self.name, self.max_age, self._main, self.directory = name, max_age, main, directory
        self._scope, self._down_for, self._files = trio.CancelScope(), 0, {}
        self.cache, self.copies, self.starts, self.historian = None, [], [], None

    async def run(self):
        while True:
            self.starts.append(trio.current_time())
            with trio.CancelScope() as self._scope:
                history = self.historian.settings if self.historian else False
                await self._main(self, {"state_dir": self.directory, "save_interval": 3, "history": history})
            for path in self._snapshots():
                path.unlink()
            for path, data in self._files.items():
                path.write_bytes(data)
            await trio.sleep(self._down_for)

    def crash(self, down_for):
        if self.historian:
            self.historian.crash()
        self._files = {path: path.read_bytes() for path in self._snapshots()}
        self.cache, self._down_for = None, down_for
        self._scope.cancel()

    def _snapshots(self):
        return list(self.directory.glob("*.snapshot")) if self.directory else []

    async def read(self, world, cache):
        """Follow the cache with a quick watch and a slow one."""
        self.cache, self.copies = cache, [{}, {}]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(checks.check_watch, world, cache, self.copies[0], 0)
            nursery.start_soon(checks.check_watch, world, cache, self.copies[1], 0.2)


class System:
    """A subclass has `set_up`, which makes the `world` and processes, `actions`, `check_reads` and `check_the_end`."""

    def __init__(self, seed, directory, log):
        self.seed, self.chance, self.directory, self.log = seed, random.Random(seed), directory, log
        self.processes, self.clients, self._historian = [], [], None
        self.history_chance = random.Random(f"history {seed}")  # so that the other faults do not depend on it

    def add_process(self, name, main, max_age):
        self.processes.append(
            Process(name, main, max_age, self.directory / name if self.chance.random() < 0.5 else None)
        )
        return self.processes[-1]

    async def run(self):
        tasks = count_tasks()
        async with contextlib.AsyncExitStack() as stack:
            await self.set_up(stack)
            # One process at most keeps history, since one's has no bearing on another's.
            if keeper := self.history_chance.choice([*self.processes * 2, None]):
                self._historian = keeper.historian = Historian(keeper, self)
                stack.enter_context(self._historian.installed())
            async with open_background() as self.tasks:
                for each in filter(None, [*self.processes, *self.clients, self._historian]):
                    self.tasks.start_soon(each.run)
                async with trio.open_nursery() as self.faults:
                    await self.suffer()
                await self.heal()
                await self.converge()
                if self._historian:
                    await self._historian.check_the_end()
        require(count_tasks() == tasks, "a good guest", "tasks are left")
        for record in self.log:
            checks.check_no_secret("the log", record.getMessage())
            require(not record.exc_info, "no bug is logged", record.getMessage(), record.exc_info)

    async def suffer(self):
        for _ in range(STEPS):
            self.chance.choice(self.actions())()
            if self._historian:
                self._historian.step()
            await self._pass_time(self.chance.choice([0, 0, 0.01, 0.1, 0.6, 2]))

    def crash(self, process):
        if process.cache is not None:
            process.crash(self.chance.choice([0.02, 2]))

    def for_a_while(self, fault, chance=None):
        async def hold():
            with fault:
                await trio.sleep((chance or self.chance).choice([0.3, 2, 9]))

        self.faults.start_soon(hold)

    async def _pass_time(self, seconds):
        """Reads are checked in the midst of the work too, a few turns of the scheduler into it."""
        for _ in range(self.chance.randrange(12)):
            await trio.lowlevel.checkpoint()
        for wait in (seconds, 0):
            for process in self.processes:
                if process.cache is not None:
                    self.check_reads(process)
            if not wait:
                return
            await trio.sleep(before := wait * self.history_chance.random())
            if self._historian:
                await self._historian.look()
            await trio.sleep(wait - before)

    async def heal(self):
        for key, value in self.world.truth().items():
            if value is UNDECODABLE:
                self.chance.choice([self.world.put, self.world.remove])(key)

    async def converge(self):
        """A run ends once all is well, since idling is much of its cost. One in five waits to see that it stays so."""
        deadline = trio.current_time() + HEALING
        while self.seed % 5 != 3 and trio.current_time() + 1 < deadline:
            await trio.sleep(1)
            is_up = all(process.cache is not None for process in self.processes)
            if is_up and (self._historian is None or self._historian.is_recording()):
                with contextlib.suppress(checks.Broken, NotReady):
                    return await self.check_the_end()
        await trio.sleep_until(deadline)
        return await self.check_the_end()


def count_tasks():
    def below(task):
        return 1 + sum(below(child) for nursery in task.child_nurseries for child in nursery.child_tasks)

    return below(trio.lowlevel.current_root_task())
