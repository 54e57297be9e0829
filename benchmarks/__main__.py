"""Run benchmarks, print their figures and merge them into results.json. Run nothing else meanwhile."""

import argparse
import asyncio
import signal
import sys
import time
from pathlib import Path

from benchmarks import race, scale, width
from benchmarks.bench import Bench
from benchmarks.figures import row
from benchmarks.results import Results
from benchmarks.rig import Rig
from benchmarks.script import Script
from bide.worker.binary import temporal_binary

RESULTS = Path(__file__).with_name("results.json")
CASES = {
    f"{part}.{case.__name__}": case for part, module in (("scale", scale), ("width", width)) for case in module.CASES
}
NAMES = [*(f"race.{case}" for case in race.CASES), *CASES]
PATIENCE = 1_200


def parse(arguments):
    def some_of(choices):
        def read(text):
            chosen = [word.strip().lower() for word in text.split(",")]
            if not set(chosen) <= set(choices):
                raise argparse.ArgumentTypeError(f"choose from {', '.join(choices)}")
            return chosen

        return {"type": read, "default": list(choices), "help": f"some of {', '.join(choices)}, joined by commas"}

    epilog = f"Cases: {', '.join(NAMES)}. `python -m benchmarks.render` then updates docs/performance.md."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("names", nargs="*", metavar="NAME", help="race, scale, width or one case; by default, all")
    parser.add_argument("--entrants", **some_of(race.ENTRANTS))
    parser.add_argument("--via", **some_of(["python", "cli", "http"]))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N", help="of the race")
    parser.add_argument("--seed", type=int, default=1, help="of the random inputs")
    parser.add_argument("--tiny", action="store_true", help="only check that the cases work; needs --results")
    parser.add_argument("--results", type=Path, metavar="FILE", help="in place of benchmarks/results.json")
    options = parser.parse_args(arguments)
    asked = {name.strip().lower() for name in options.names}
    if unknown := asked - {*NAMES, "race", "scale", "width"}:
        parser.error(f"there is no benchmark {min(unknown)!r}. Choose from race, scale, width, {', '.join(NAMES)}")
    if options.tiny and not options.results:
        parser.error("--tiny needs --results FILE, so that its figures do not replace the real ones")
    options.names = [name for name in NAMES if not asked or asked & {name, name.partition(".")[0]}]
    return options


async def measure(names, options, results):
    """Cases share one rig and worker. After a failure, which may leave anything behind, the rest get new ones."""
    while names:
        name = None
        try:
            async with Rig() as rig:
                await rig.worker()
                bench = Bench(rig, options)
                await bench.run(Script(steps=2, size=40_000))  # Large enough to open the store on both sides.
                while names:
                    name = names.pop(0)
                    bench.random.seed(f"{options.seed} {name}")
                    results.add(name, await shown(name, CASES[name](bench)))
        except Exception:
            if name is None:
                raise
            results.note_failure(name)


async def shown(name, case):
    print(f"\n{name}", flush=True)
    began, figures = time.monotonic(), []
    async with asyncio.timeout(PATIENCE):
        async for figure in case:
            figures.append(figure)
            print("  {:<66} {:>18}  against {:<30} {:>7}".format(*row(figure)), flush=True)
    print(f"  ({time.monotonic() - began:.0f} s)")
    return figures


async def main(options):
    # The server is in a session of its own, so only a tidy exit stops it.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    results = Results(options.results or RESULTS, await temporal_binary(), options)
    if workloads := [name.removeprefix("race.") for name in options.names if name not in CASES]:
        try:
            await race.race(workloads, options, results)
        except Exception:
            results.note_failure("race")
    await measure([name for name in options.names if name in CASES], options, results)
    return f"Failed: {'; '.join(results.failed)}" if results.failed else 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main(parse(sys.argv[1:]))))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("Stopped. The cases that finished are in the results.")
