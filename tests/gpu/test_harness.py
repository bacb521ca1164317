"""Tests of the harness itself, which need neither a GPU nor gpufl."""

import contextlib
import io
import signal
import sys
import tarfile
import tempfile
import unittest
from pathlib import Path

import soak
from benchmark import accuracy, summary, turns, windows
from benchmark.stats import Overhead, Span
from harness import artifacts, loops, registry, runner, sessions
from harness.context import Context
from harness.job import Job, JobError
from harness.recording import Frame, Group
from harness.registry import Body, Check
from harness.result import Result


def declare(body: Body, *needs: str, timeout: float = 600) -> Check:
    return Check(body.__name__, "test", "", body, needs, alone=False, timeout=timeout)


def passes(context: Context) -> None:
    facts = context.start("job", ["echo", '{"answer": 42}']).finish()
    context.result.equal("answer", facts["answer"], 42)


def job_fails(context: Context) -> None:
    context.start("job", ["sh", "-c", "echo the cause >&2; exit 3"]).finish()


class Running(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.work = Path(folder.name)

    def run_checks(self, *checks: Check, time_limit: float = 600) -> list[Result]:
        with contextlib.redirect_stdout(io.StringIO()):
            return runner.run_all(list(checks), Path("gpufl"), self.work, time_limit)

    def test_no_failure_stops_the_others(self) -> None:
        def raises(_: Context) -> None:
            raise KeyError("a column")

        def measures_nothing(_: Context) -> None:
            pass

        results = self.run_checks(*map(declare, [job_fails, raises, measures_nothing, passes]))
        self.assertEqual([r.status for r in results], ["failed", "failed", "failed", "passed"])
        self.assertIn("the cause", str(results[0]))
        self.assertIn("a column", str(results[1]))
        self.assertTrue(runner.closing_lines(results).endswith("1 passed, 3 failed, 0 skipped"))

    def test_a_job_that_hangs_is_killed(self) -> None:
        jobs: list[Job] = []

        def hangs(context: Context) -> None:
            jobs.append(context.start("job", ["sleep", "600"]))
            jobs[0].finish()

        [result] = self.run_checks(declare(hangs, timeout=0.2))
        self.assertIn("ran out of time", str(result))
        self.assertFalse(jobs[0].running)

    def test_a_job_that_crashes_says_where(self) -> None:
        def crashes(context: Context) -> None:
            command = [sys.executable, "-c", "import ctypes; ctypes.string_at(8)"]
            context.start("job", command, loops.crash_report(context)).keep_running(60)

        [result] = self.run_checks(declare(crashes))
        for words in ("status -11", "signal 11 at 0x8, on thread python", "ffi"):
            self.assertIn(words, str(result))

    def test_a_session_is_seen_to_open_and_end(self) -> None:
        def follows(context: Context) -> None:
            say = "while read word; do echo gpufl shim[1]: session $word >&2; done"
            job = context.start("job", ["sh", "-c", say])
            for word, is_open in [("opened", True), ("ended", False), ("opened", True)]:
                job.send(word)
                sessions.wait(job, until_open=is_open)
            context.result.equal("sessions", (sessions.opened(job), sessions.ended(job)), (2, 1))

        [result] = self.run_checks(declare(follows))
        self.assertEqual(result.status, "passed", result)

    def test_a_check_past_the_time_limit_fails(self) -> None:
        [result] = self.run_checks(declare(passes), time_limit=0)
        self.assertEqual(result.status, "failed")

    def test_a_missing_module_is_named(self) -> None:
        [result] = self.run_checks(declare(passes, "no_such_framework"))
        self.assertEqual(result.skipped, "needs no_such_framework")

    def test_logs_are_kept(self) -> None:
        results = self.run_checks(declare(job_fails))
        out = self.work / "out"
        out.mkdir()
        artifacts.save(results, "machine", self.work, out)
        with tarfile.open(out / "logs.tar.gz") as logs:
            self.assertIn("job_fails/job.err", logs.getnames())


class Selecting(unittest.TestCase):
    def test_by_name_or_topic(self) -> None:
        known = registry.discover()
        names = {check.name for check in registry.select(known, "training,frameworks")}
        self.assertLessEqual({"training", "triton", "jax"}, names)
        self.assertNotIn("launch_loop", names)
        self.assertRaises(LookupError, registry.select, known, "training,typo")


class Turns(unittest.TestCase):
    def pair(self, *tool_ns: int) -> turns.Pair:
        def turn(ns: int) -> list[Span]:
            return [(0, 999), (1000, 1000 + ns)]

        return turns.Pair([turn(100) for _ in tool_ns], [turn(ns) for ns in tool_ns])

    def test_more_turns_do_not_hide_how_processes_differ(self) -> None:
        ratios = turns.ratios([self.pair(*[ns] * 50, 9000) for ns in (90, 100, 120)])
        self.assertEqual(ratios, [0.9, 1.0, 1.2])
        self.assertGreater(Overhead.of(ratios).error, 0.2)

    def test_a_lone_pair_has_a_ratio_for_each_turn(self) -> None:
        self.assertEqual(turns.ratios([self.pair(110, 150)]), [1.1, 1.5])


class Accuracy(unittest.TestCase):
    def test_a_job_that_drifts_is_no_error_of_the_estimate(self) -> None:
        before, after = {"f;a": 600, "f;b": 300}, {"f;a": 600, "f;b": 500}
        row = accuracy.compare({"f;a": 600, "f;b": 400}, before, after)
        self.assertEqual(list(row.values())[:3], ["+0.0%", "0.0%", "+22.2%"])

    def test_the_kernel_that_is_furthest_off_is_named(self) -> None:
        exact = {"f;a": 600, "f;b": 300, "f;c": 50, "g;c": 50}
        row = accuracy.compare({"f;a": 610, "f;b": 300}, exact, exact)
        self.assertEqual(row["against record"], "-9.0%")
        self.assertEqual(row["furthest kernel"], "-10.0% of the total: c")
        self.assertRaises(JobError, accuracy.compare, {}, exact, exact)


class Windows(unittest.TestCase):
    def test_a_stall_and_slow_steps_are_spread_over_the_cycle(self) -> None:
        millisecond, steps, now = 1_000_000, [], 0
        while now < 35_000:
            # In each 10 s, a stall of 50 ms and ten steps that take 5 ms longer.
            length = 60 if now % 10_000 == 5000 else 15 if 5060 <= now % 10_000 < 5210 else 10
            steps.append((now * millisecond, (now + length) * millisecond))
            now += length
        spans = [(at * millisecond, (at + 200) * millisecond) for at in (5020, 15_020, 25_020)]
        for ratio in windows.ratios(steps, spans):
            self.assertAlmostEqual(ratio, 10_000 / 9900)
        self.assertEqual(len(windows.ratios(steps, spans)), 3)


class Summary(unittest.TestCase):
    def test_parts_add_up_and_each_process_has_its_own_step(self) -> None:
        parts = {
            summary.WINDOWS: summary.Cost(Overhead(0.007, 0.003, 5), 20e6),
            summary.BETWEEN: summary.Cost(Overhead(0.001, 0.004, 5), 20e6),
            "floor": summary.Cost(Overhead(0.02, 0, 5), 10e6),
            "record": summary.Cost(Overhead(0.03, 0, 5), 20e6),
        }
        costs = {(tool, "decoder"): cost for tool, cost in parts.items()}
        rows = {
            row["measure"]: row["decoder"] for row in summary.table(costs, {"decoder": 200}, [])
        }
        self.assertEqual(rows["agent"], "+0.80% ±0.50%")
        self.assertEqual(rows["record over floor, µs a launch"], "2.00 ±0.00")


class Soaking(unittest.TestCase):
    def test_each_kind_of_harm_is_named(self) -> None:
        self.assertIsNone(soak.harm({"status": 0, "result": 2}, 2))
        self.assertEqual(soak.harm({"status": 0, "result": 3}, 2), "gave 3, not 2")
        self.assertEqual(soak.harm({"status": 0}, 2), "gave None, not 2")
        self.assertEqual(soak.harm({"status": -signal.SIGALRM}, 2), "hung")
        self.assertEqual(soak.harm({"status": -signal.SIGABRT, "result": 2}, 2), "died of SIGABRT")

    def test_growth_leaves_out_the_start_of_a_job(self) -> None:
        resident = {ended: min(ended, 10) * 10**8 + ended * 1000 for ended in range(60)}
        self.assertAlmostEqual(soak.Outcome(sessions=60, resident=resident).growth() or 0, 1000)
        self.assertIsNone(soak.Outcome(sessions=5, resident=resident).growth())


class Stacks(unittest.TestCase):
    def rooted(self, *functions: str) -> bool:
        frames = tuple(Frame("native", function, None, None) for function in functions)
        return Group(frames, "kernel", None, 1, 1).rooted

    def test_a_whole_stack_begins_where_a_thread_does(self) -> None:
        self.assertTrue(self.rooted("_start", "__libc_start_main", "main"))
        self.assertTrue(self.rooted("libc.so.6+0x129c3c", "libc.so.6+0x9caa4", "worker"))
        self.assertFalse(self.rooted("main", "step"))
        self.assertFalse(self.rooted("_start", "[graph]", "[unwind failed]", "capture"))
