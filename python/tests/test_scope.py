"""`scope`, by the ranges that launches are recorded in."""

import asyncio
import inspect
import signal
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator

import pytest
from jobs import TOOLS, Jobs, line, tell

from gpufl_profiler import scope

NESTED = """
        import driver

        @scope("décor")
        def recurse(depth):
            recurse(depth - 1) if depth else driver.launch("deep")

        def work():
            with scope("outer"):
                recurse(1)
                try:
                    with scope("failing"):
                        raise KeyError
                except KeyError:
                    driver.launch("caught")
            driver.launch("outside")
"""
NESTED_LAUNCHES = {
    ("deep", "outer > décor > décor"): 1,
    ("caught", "outer"): 1,
    ("outside", None): 1,
}


def test_scopes_nest_under_gpufl_record(either: Jobs) -> None:
    assert either.record(NESTED + "\n        work()") == NESTED_LAUNCHES


def test_scopes_nest_under_profile(either: Jobs) -> None:
    either.run(NESTED + "\n        with profile('run'): work()")
    assert either.launches("run", "range_path") == NESTED_LAUNCHES
    assert either.launches("run", "source_line").keys() == {
        ("deep", 6),
        ("caught", 15),
        ("outside", 16),
    }


def test_scopes_nest_under_the_agent(root: Jobs) -> None:
    code = NESTED + "\n        print(); input(); work(); driver.finish(); input()"
    with_shim = ["sh", "-c", 'eval "$("$0" env)" && exec "$@"', str(root.gpufl)]
    job = root.start([*with_shim, *root.script(code)])
    line(job)
    flags = ["--store=run", f"--pid={job.pid}", "--max-overhead=off"]
    agent = root.start([root.gpufl, "agent", *flags])
    while "traced" not in root.start([root.gpufl, "doctor", f"--pid={job.pid}"]).communicate()[0]:
        assert agent.poll() is None
    tell(job)
    job.communicate("\n")
    agent.send_signal(signal.SIGTERM)
    assert agent.wait() == 0
    assert root.launches("run", "range_path") == NESTED_LAUNCHES


def test_a_scope_may_straddle_the_start_or_the_end_of_a_recording(jobs: Jobs) -> None:
    jobs.run("""
        import driver
        early, late = scope("early"), scope("late")
        early.__enter__()
        with profile("first"):
            with scope("kept"):
                early.__exit__(None, None, None)
                driver.launch("one")
            late.__enter__()
        late.__exit__(None, None, None)
        with profile("second"):
            driver.launch("two")
    """)
    assert jobs.launches("first", "range_path") == {("one", "kept"): 1}
    assert jobs.launches("second", "range_path") == {("two", None): 1}


def test_a_decorated_generator_is_in_its_ranges_only_while_it_runs(jobs: Jobs) -> None:
    launches = jobs.record("""
        import driver, threading

        @scope("load")
        def batches():
            with scope("file"):
                try:
                    while True:
                        driver.launch("read")
                        yield
                finally:
                    driver.launch("close")

        def consume():
            next(loader)
            driver.launch("use")

        loader = batches()
        with scope("step"):
            consume()
        thread = threading.Thread(target=consume)
        thread.start()
        thread.join()
        del loader
        driver.launch("end")
    """)
    assert launches == {
        ("read", "step > load > file"): 1,
        ("use", "step"): 1,
        ("read", "load > file"): 1,
        ("use", None): 1,
        ("close", "load > file"): 1,
        ("end", None): 1,
    }


def test_decorated_coroutines_keep_their_ranges_apart(jobs: Jobs) -> None:
    launches = jobs.record("""
        import asyncio, driver

        @scope("stream")
        async def tokens(name):
            for _ in range(2):
                await asyncio.sleep(0)
                driver.launch(f"token_{name}")
                yield

        @scope("request")
        async def request(name):
            with scope(name):
                async for _ in tokens(name):
                    driver.launch(f"send_{name}")

        async def main():
            cancelled = asyncio.create_task(request("c"))
            await asyncio.sleep(0)
            cancelled.cancel()
            driver.launch("between")
            await asyncio.gather(request("a"), request("b"))

        asyncio.run(main())
        driver.launch("end")
    """)
    assert launches == {
        ("token_a", "request > a > stream"): 2,
        ("token_b", "request > b > stream"): 2,
        ("send_a", "request > a"): 2,
        ("send_b", "request > b"): 2,
        ("between", None): 1,
        ("end", None): 1,
    }


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.14", "uvloop"])
def test_a_block_in_a_task_covers_no_other_tasks_work(root: Jobs, python: str) -> None:
    root.python = TOOLS / ("uvloop" if python == "uvloop" else f"python/{python}") / "bin/python"
    root.environment["LOOP"] = "uvloop" if python == "uvloop" else "asyncio"
    launches = root.record("""
        import asyncio, driver

        @scope("decorated")
        async def layer(name):
            await asyncio.sleep(0)
            driver.launch(name)

        async def request(name):
            with scope(name):
                for pause in (0.001, 0):
                    await asyncio.sleep(pause)
                    driver.launch(name)
                await layer(name)
            driver.launch("after")

        async def main():
            cancelled = asyncio.create_task(request("c"))
            await asyncio.sleep(0)
            driver.launch("between")
            cancelled.cancel()
            await asyncio.gather(request("a"), request("b"))

        with scope("loop"):
            __import__(os.environ["LOOP"]).run(main())
    """)
    assert launches == {
        ("between", "loop"): 1,
        ("after", "loop"): 2,
        **{(name, f"loop > {name}"): 2 for name in "ab"},
        **{(name, f"loop > {name} > decorated"): 1 for name in "ab"},
    }


def test_a_block_stays_open_around_a_nested_loop(jobs: Jobs) -> None:
    launches = jobs.record("""
        import asyncio, driver

        async def main():
            with scope("outer"):
                # As nest_asyncio does while it runs other tasks.
                running, loop = asyncio.tasks._current_tasks, asyncio.get_running_loop()
                running[loop] = running.pop(loop)
                driver.launch("after")

        asyncio.run(main())
    """)
    assert launches == {("after", "outer"): 1}


def test_blocks_may_end_out_of_order_or_on_another_thread(jobs: Jobs) -> None:
    launches = jobs.record("""
        import driver, threading

        def suspended(name):
            with scope(name):
                yield

        def finish_elsewhere():
            with scope("thread"):
                second.close()
                driver.launch("elsewhere")

        first, second = suspended("first"), suspended("second")
        next(first), next(second)
        first.close()
        driver.launch("between")
        thread = threading.Thread(target=finish_elsewhere)
        thread.start()
        thread.join()
        with scope("next"):
            driver.launch("after")
        driver.launch("end")
    """)
    assert launches == {
        ("between", "second"): 1,
        ("elsewhere", "thread"): 1,
        ("after", "next"): 1,
        ("end", None): 1,
    }


def test_threads_may_share_one_scope(jobs: Jobs) -> None:
    launches = jobs.record("""
        import driver, threading
        shared, turn = scope("shared"), threading.Barrier(2)

        def other():
            turn.wait()
            with shared:
                turn.wait(), turn.wait()
                driver.launch("inside")

        thread = threading.Thread(target=other)
        thread.start()
        with shared:
            turn.wait(), turn.wait()
        driver.launch("outside")
        turn.wait()
        thread.join()
    """)
    assert launches == {("inside", "shared"): 1, ("outside", None): 1}


@pytest.mark.parametrize("version", ["2.10", "2.13"])
def test_recording_changes_no_graph_of_torch_compile(root: Jobs, version: str) -> None:
    root.python = TOOLS / "torch" / version / "bin/python"
    root.run("""
        import driver, torch, warnings
        warnings.simplefilter("default")
        graphs = []

        @scope("function")
        def layer(x):
            return x.sin()

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        def model(x):
            with scope("block"):
                return layer(x) + 1

        model(torch.ones(1))
        with profile("run"), scope("around"):
            model(torch.ones(1))
            driver.launch("after")
        assert len(graphs) == 1
    """)
    assert root.launches("run", "range_path") == {("after", "around"): 1}


def test_a_decorated_generator_behaves_as_it_did() -> None:
    @scope("echo")
    def echo(first: int) -> Generator[object, int, str]:
        try:
            yield (yield first)
        except KeyError as error:
            yield error.args
        return "result"

    assert inspect.isgeneratorfunction(echo) and echo.__name__ == "echo"
    generator = echo(first=1)
    assert [next(generator), generator.send(2), generator.throw(KeyError(3))] == [1, 2, (3,)]
    with pytest.raises(StopIteration, match="result"):
        next(generator)


def test_a_decorated_generator_does_not_keep_what_it_yielded() -> None:
    @scope("load")
    def batches() -> Iterator[set[int]]:
        yield set()

    generator = batches()
    batch = weakref.ref(next(generator))
    assert batch() is None


def test_decorated_coroutines_behave_as_they_did() -> None:
    closed = []

    @scope("echo")
    async def echo() -> AsyncGenerator[object, int]:
        try:
            yield (yield 1)
        except KeyError as error:
            yield error.args
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    @scope("main")
    async def main() -> list[object]:
        stream = echo()
        items = [await anext(stream), await stream.asend(2), await stream.athrow(KeyError(3))]
        await stream.aclose()
        return [*items, *closed]

    assert inspect.iscoroutinefunction(main) and inspect.isasyncgenfunction(echo)
    assert asyncio.run(main()) == [1, 2, (3,), True]


def test_a_decorator_with_no_name_is_refused() -> None:
    with pytest.raises(TypeError, match="takes a name"):
        scope(print)  # type: ignore[arg-type]
