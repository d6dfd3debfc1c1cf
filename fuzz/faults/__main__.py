"""Run clients and engines under faults, and check what happened. It needs Linux and root."""

import argparse
import contextlib
import itertools
import math
import os
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fuzz.faults import checker, history, nemesis
from fuzz.faults.cell import PATIENCE_SECONDS, SETUPS, Cell, ClientLostError, Setup
from fuzz.faults.history import Strike

# How long a cell may take to recover from a harmful fault before its engines are restarted.
_UNAIDED_SECONDS = 6.0
_BREACHES_SHOWN = 2


@dataclass(frozen=True)
class Trial:
    """What one cell goes through."""

    setup: Setup
    folder: Path
    python: str
    seed: str
    kinds: list[str]
    faults: int
    operations: int

    def run(self) -> tuple[checker.Verdict, list[Strike]]:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            cell = Cell(stack, self.setup, self.folder, self.python, self.seed)
            with contextlib.suppress(ClientLostError):
                self._strike_all(cell)
            ended_well = cell.close_client()
        strikes = history.read_strikes(self.folder)
        verdict = checker.check(
            history.read_attempts(self.folder), strikes, history.read_deeds(self.folder)
        )
        if not ended_well:
            what = f"the client's process crashed or hung: see {self.folder / 'log.txt'}"
            verdict.breaches.append(checker.Breach(checker.ENDS, what, f"{len(strikes)} faults"))
        return verdict, strikes

    def _strike_all(self, cell: Cell) -> None:
        chance = random.Random(self.seed)
        names = itertools.islice(nemesis.plan(self.kinds, chance), self.faults)
        with (self.folder / "strikes.jsonl").open("w", 1, encoding="utf-8") as file:
            if not cell.is_served_within(PATIENCE_SECONDS):
                raise RuntimeError(f"the cell did not start: see {self.folder / 'log.txt'}")
            for number, name in enumerate(names, 1):
                fault = nemesis.FAULTS[name]
                strike = Strike(name, fault in nemesis.HARMLESS, time.monotonic(), recovery="never")
                try:
                    cell.tell(calm_since=None)
                    fault(nemesis.Fault(cell, strike, random.Random(chance.random())))
                    patience = PATIENCE_SECONDS if strike.is_harmless else _UNAIDED_SECONDS
                    strike.recovery = cell.recover(patience)
                finally:
                    file.write(history.line_of(strike))
                if strike.recovery == "never":
                    return
                share = self.operations * number / self.faults
                cell.wait_for_operations(share)


def main() -> int:
    arguments = _parse()
    setups = [setup for setup in SETUPS if all(word in str(setup) for word in arguments.setup)]
    trials = [
        Trial(
            setup,
            arguments.folder.resolve() / str(setup),
            os.path.abspath(arguments.python),
            f"{arguments.seed} {setup}",
            arguments.only,
            math.ceil(arguments.faults / len(setups)),
            math.ceil(arguments.operations / len(setups)),
        )
        for setup in setups
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(Trial.run, trials))
    verdicts = dict(zip(setups, (verdict for verdict, _ in results), strict=True))
    _report(verdicts, [strike for _, strikes in results for strike in strikes])
    return 1 if any(verdict.breaches for verdict in verdicts.values()) else 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzz.faults", description=__doc__)
    add, kinds = parser.add_argument, list(nemesis.FAULTS)
    add("--faults", type=int, default=120, help="over all setups (default: 120)")
    add(
        "--operations",
        type=int,
        default=0,
        help="the least calls, streams and swaps, over all setups",
    )
    add("--seed", type=int, default=1)
    add("--only", nargs="+", choices=kinds, default=kinds, metavar="FAULT", help=", ".join(kinds))
    words = sorted({word for setup in SETUPS for word in vars(setup).values()})
    add("--setup", nargs="+", choices=words, default=[], help="only the setups with all of these")
    add("--jobs", type=int, default=len(SETUPS), help="setups at a time (default: all)")
    add("--python", default=sys.executable, help="the Python whose ts_wire is on trial")
    add("--folder", type=Path, default=Path("build/faults"), help="for the histories and logs")
    arguments = parser.parse_args()
    if not any(all(word in str(setup) for word in arguments.setup) for setup in SETUPS):
        parser.error("no setup has all of those words")
    return arguments


def _report(verdicts: dict[Setup, checker.Verdict], strikes: list[Strike]) -> None:
    outcomes = sum((verdict.outcomes for verdict in verdicts.values()), Counter[tuple[str, str]]())
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{count:>10,}  {kind}: {outcome}")
    restarts = Counter(strike.name for strike in strikes if strike.recovery != "unaided")
    for name, count in sorted(Counter(strike.name for strike in strikes).items()):
        print(f"{count:>10,}  {name}, {restarts[name]} with a restart of the engines")
    for setup, verdict in verdicts.items():
        for rule, count in Counter(breach.rule for breach in verdict.breaches).items():
            print(f"\n{setup}: {count:,} times broken")
            for breach in [b for b in verdict.breaches if b.rule == rule][:_BREACHES_SHOWN]:
                print(f"    {breach}")
    tokens = sum(verdict.tokens for verdict in verdicts.values())
    breaches = sum(len(verdict.breaches) for verdict in verdicts.values())
    print(
        f"\n{outcomes.total():,} operations, {tokens:,} tokens, {len(strikes):,} faults, "
        f"{sum(os.times()[:4]):.0f} s of CPU: {breaches:,} breaches"
    )


if __name__ == "__main__":
    sys.exit(main())
