"""`python -m gpufl_profiler`."""

from jobs import Jobs


def test_a_recorded_command_starts_and_ends_as_under_the_binary(jobs: Jobs) -> None:
    def outcome(name: str, *gpufl: object) -> tuple[int, list[str]]:
        script = r"grep '^Sig[IB]' /proc/$$/status; tr '\0' '\n' </proc/$$/environ; exit 7"
        job = jobs.start([*map(str, gpufl), "record", "-o", name, "--", "sh", "-c", script])
        # The shim has another folder each time.
        lines = [line for line in job.communicate()[0].splitlines() if "cupti_shim" not in line]
        return job.returncode, lines

    status, lines = outcome("binary", jobs.gpufl)
    assert status == 7 and f"HOME={jobs.folder}" in lines
    assert outcome("module", jobs.python, "-m", "gpufl_profiler") == (status, lines)
