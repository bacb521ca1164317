"""`python -m gpufl_profiler`."""

from jobs import Jobs


def test_a_recorded_command_starts_and_ends_as_under_the_binary(jobs: Jobs) -> None:
    def outcome(name: str, *gpufl: object) -> tuple[int, list[str]]:
        # No shell comes between, since dash changes its signal mask whenever it forks.
        sed = ["sed", "-n", r"/^Sig[IB]/p; /\x00/ {s//\n/g; p}; $q7"]
        command = [*sed, "/proc/self/status", "/proc/self/environ"]
        record = [*map(str, gpufl), "record", "-o", name, "--", *command]
        job = jobs.start(["env", "--block-signal=USR1", *record])
        # The shim has another folder each time.
        lines = [line for line in job.communicate()[0].splitlines() if "cupti_shim" not in line]
        return job.returncode, lines

    status, lines = outcome("binary", jobs.gpufl)
    assert status == 7 and f"HOME={jobs.folder}" in lines
    assert "SigBlk:\t0000000000000200" in lines
    assert outcome("module", jobs.python, "-m", "gpufl_profiler") == (status, lines)
