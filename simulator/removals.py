"""Removes each fence and each wait of the kernels singly, and requires that a test then fails.

A removal that no test catches must be in the table of docs/simulator.md, with its reason. All
removals share one build: a copy of csrc in which an environment variable turns one call off.
"""

import argparse
import collections
import os
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A call is a fence or a wait by its name. Those that only wrap others count too, since each of
# their callers needs them for a reason of its own.
CALL = re.compile(
    r"(?:\w+(?:\.|::))*\b(?P<name>(?:fence|wait|sync)_\w+|__sync\w+|barrier_passed|poll|flush"
    r"|acquire)(?:<[^<>()]*>)?\("
)
DEFINITION = re.compile(r"(?:FERRO_DEVICE|__noinline__)[^(]*?(\w+)\(|FERRO_KERNEL\((\w+)")
TABLE_ROW = re.compile(r"^\| `([\w/.]+)` \| `(\w+)` \| `([\w #]+)` \|", re.MULTILINE)

# Each removal is tried on those of these tests that reach it, in this order.
TESTS = [
    f"simulator::{test}"
    for test in [
        "shapes::long_rows_with_tma",
        "low_latency::any_rank_count",
        "throughput::any_rank_count",
        "plain_loads::any_rank_count",
        "shapes::many_slots_in_both_protocols",
        "low_latency::ranks_that_disagree_or_stay_away",
        "low_latency::a_missing_rank_is_masked",
        "low_latency::split_calls_in_every_order_with_slow_ranks",
        "throughput::a_plan_that_follows_the_guess",
        "low_latency::sm_budgets_that_differ",
        "low_latency::offered_rows_outlast_their_readers",
        "low_latency::a_combine_in_slices",
        "low_latency::rows_leave_as_their_counters_arrive",
        "low_latency::a_buffer_for_prefill_also_decodes",
        "throughput::a_fast_sender_waits_for_its_ring",
        "throughput::an_fp8_combine",
        "two_nodes::an_fp8_combine",
        "stops::every_absent_rank_is_named",
        "stops::a_rank_is_lost_while_it_makes_offers",
        "stops::offered_rows_outlast_a_reader_that_stops",
        "stops::a_rank_is_lost_in_the_throughput_protocol",
        "stops::a_rank_that_goes_missing_while_it_pulls_takes_no_wrong_row",
        "two_nodes::any_rank_count",
        "two_nodes_latency::ranks_finish_in_different_orders",
        "shapes::long_rows_across_domains",
        "uneven_plain_loads::ranks_4",
        "two_nodes::a_plan_that_follows_the_guess",
        "shapes::many_slots_across_domains",
        "two_nodes_latency::a_whole_domain_is_masked",
        "two_nodes_latency::a_missing_rank_is_masked",
        "uneven_latency::a_missing_rank_is_masked",
        "network::nine_domains_of_eight_in_latency_mode",
        "network::a_host_that_is_cut_off_is_named",
        "early::ranks_that_differ_as_they_may_get_the_right_sums",
        "throughput::replicas_level_each_domain",
        "throughput::placed_replicas_share_their_rows_evenly",
        "throughput::replicas_in_any_memory_get_weights_and_give_gradients",
        "throughput::replicas_share_the_ring_with_other_calls",
        "throughput::a_bad_table_of_replicas",
        "replicas::a_rank_is_lost_in_a_transfer",
        "replicas::of_the_most_experts",
        "replicas::on_34_ranks",
    ]
]
# A removal may leave a kernel in an endless loop.
CPU_SECONDS = 20


@dataclass(frozen=True)
class Site:
    number: int
    file: str
    line: int
    function: str
    call: str  # with " #2" if it is the second of that name in the function

    def key(self) -> tuple[str, str, str]:
        return self.file, self.function, self.call

    def __str__(self) -> str:
        return f"{self.file}:{self.line} {self.function} {self.call}"


def closing_parenthesis(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[index], 0)
        if depth == 0:
            return index
    raise ValueError(f"unbalanced parentheses after {text[start : start + 40]!r}")


def mark(file: str, text: str, sites: list[Site]) -> str:
    """Makes each fence and wait in `text` removable, and appends it to `sites`."""
    code = re.sub(r"//.*", lambda comment: " " * len(comment[0]), text)
    definitions = {found.end(): found[1] or found[2] for found in DEFINITION.finditer(code)}
    seen = collections.Counter[tuple[str, str]]()
    insertions = []
    for call in CALL.finditer(code):
        if call.end() in definitions:
            continue
        function, name = definitions[max(d for d in definitions if d < call.end())], call["name"]
        seen[function, name] += 1
        label = name if seen[function, name] == 1 else f"{name} #{seen[function, name]}"
        number, end = len(sites), closing_parenthesis(code, call.end())
        sites.append(Site(number, file, code.count("\n", 0, call.start()) + 1, function, label))
        if name.startswith("__syncthreads_"):
            # Without the barrier, each thread goes by its own vote.
            vote = code[call.end() : end]
            around = f"(is_removed<{number}>() ? bool({vote}) : ", ")"
        else:
            around = f"unless_removed<{number}>([&] {{ return ", "; })"
        insertions += [(call.start(), around[0]), (end + 1, around[1])]
    for position, insertion in sorted(insertions, reverse=True):
        text = text[:position] + insertion + text[position:]
    return text


def build(out: Path, jobs: int) -> list[Site]:
    sites: list[Site] = []
    for path in sorted(filter(Path.is_file, (ROOT / "csrc").rglob("*"))):
        file, text = path.relative_to(ROOT / "csrc").as_posix(), path.read_text()
        if file != "common/ptx.cuh" and not file.startswith(("compat/", "probe/")):
            text = mark(file, text, sites)
        copy = out / "csrc" / file
        if not copy.exists() or copy.read_text() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
    variables = [f"OUT={out}", f"CSRC={out / 'csrc'}", "CPPFLAGS=-include removal.h"]
    make = ["make", "--silent", f"--jobs={jobs}", "-C", str(ROOT / "simulator")]
    subprocess.run(make + variables, check=True)
    return sites


@dataclass
class Runner:
    program: Path
    out: Path

    def run(self, test: str, seed: int, removal: int) -> subprocess.CompletedProcess[str]:
        variables = {
            "FERRO_EP_SIMULATOR_LIBRARIES": str(self.out / "libraries"),
            "FERRO_EP_TEST_SEED": str(seed),
            "FERRO_EP_REMOVAL": str(removal),
        }
        command = [str(self.program), "--exact", "--include-ignored", test]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    def reached_sites(self, test: str, seed: int = 0) -> set[int]:
        """Also requires that the test exists, and passes when nothing is removed."""
        done = self.run(test, seed, removal=-1)
        if "ok. 1 passed" not in done.stdout:
            sys.exit(f"{test} does not pass with nothing removed:\n{done.stdout}{done.stderr}")
        return {int(number) for number in re.findall(r"reached site (\d+)", done.stdout)}

    def catch(self, site: Site, tests: list[str], seeds: int) -> str | None:
        for seed in range(seeds):
            for test in tests:
                if self.run(test, seed, site.number).returncode != 0:
                    if seed > 0:
                        self.reached_sites(test, seed)  # the seed alone must not be to blame
                    return f"{test}, seed {seed}"
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the conformance tests' executable")
    parser.add_argument("--out", type=Path, default=ROOT / "target/tmp/removals")
    parser.add_argument("--only", default="", help="a regular expression for the sites to try")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    runner = Runner(arguments.program, arguments.out.resolve())
    sites = build(runner.out, arguments.jobs)
    listed = set(TABLE_ROW.findall((ROOT / "docs/simulator.md").read_text()))
    problems = [f"{row} is listed, but not in csrc" for row in listed - set(map(Site.key, sites))]
    sites = [site for site in sites if re.search(arguments.only, str(site))]

    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        reached = dict(zip(TESTS, pool.map(runner.reached_sites, TESTS), strict=True))

        def attempt(site: Site) -> str | None:
            tests = [test for test in TESTS if site.number in reached[test]]
            # A listed removal gets one seed, which shows if its reason no longer holds.
            return runner.catch(site, tests, 1 if site.key() in listed else arguments.seeds)

        caught = 0
        for site, catcher in zip(sites, pool.map(attempt, sites), strict=True):
            is_reached = any(site.number in numbers for numbers in reached.values())
            outcome = "not caught" if is_reached else "not reached"
            print(f"{site}: {f'caught by {catcher}' if catcher else outcome}", flush=True)
            caught += bool(catcher)
            if bool(catcher) == (site.key() in listed):
                problems.append(
                    f"{site} is {'caught, but' if catcher else outcome + ', nor'} listed"
                )

    print(f"{caught} of {len(sites)} removals were caught")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
