"""What a `scale` or `width` case is given: a running application, its doors, sizes and seeded random input."""

import asyncio
import random
import uuid
from statistics import median

from benchmarks import doors
from benchmarks.lane import in_parallel
from benchmarks.script import Script, expect

_WORDS = ["order", "refund", "Größe", "naïve", "東京", "🙂", '"quoted"', "a\\b", "<b>", "line\nbreak", "7.50", "it's"]


class Bench:
    def __init__(self, rig, options):
        self.rig, self.engine, self.tiny = rig, rig.engine, options.tiny
        self.random, self._via, self._http = random.Random(options.seed), options.via, None

    def sizes(self, usual, tiny=1):
        size = tiny if self.tiny else usual
        return size, 10 * size

    async def doors(self):
        found = {"Python": doors.Python(self.rig), "CLI": doors.CLI(self.rig)}
        if "http" in self._via:
            found["HTTP"] = self._http = self._http or await doors.HTTP.open(self.rig)
        return {name: door for name, door in found.items() if name.lower() in self._via}

    def text(self, size=None):
        """About so many bytes, of the kinds that JSON has to escape."""
        words = (size or self.random.randint(40, 400)) // 7
        return " ".join(self.random.choices(_WORDS, k=words))

    def script(self, steps=0, **fields):
        return Script(steps, self.random.randint(1_500, 2_500), **fields)

    async def median(self, measure, *arguments, of=3):
        return median([await measure(*arguments) for _ in range(1 if self.tiny else of)])

    async def in_turns(self, measure, floor):
        """The median of each. Short times cannot be compared unless they were taken side by side."""
        pairs = [(await measure(), await floor()) for _ in range(1 if self.tiny else 7)]
        return [median(each) for each in zip(*pairs, strict=True)]

    async def run(self, script, text=None, *, engine=None, **options):
        """To its pause if the script leads to one, and otherwise to the right answer."""
        result = await (engine or self.engine).run("clerk", script.prompt(text or self.text()), **options)
        expect(result.status, "interrupted" if script.then == "pay" else "completed", "The run's status")
        if result.status == "completed" and not script.tokens:
            expect(result.content, script.answer, "The answer")
        return result

    async def session(self, turns):
        name = uuid.uuid4().hex
        for turn in range(turns):
            await self.run(Script(answer_size=500, earlier=turn), session=name)
        return name

    async def park(self, count, *, engine=None, **options):
        async def one():
            paused = await (engine or self.engine).run("payer", Script(then="pay").prompt(self.text()), **options)
            expect(len(paused.interrupts), 1, "The open interrupts")

        await in_parallel(count, 32, one)

    async def settle(self, seconds):
        await asyncio.sleep(0.1 if self.tiny else seconds)
