"""What a check measured, and whether each figure was acceptable."""

import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    label: str
    figure: str
    ok: bool | None
    """None where the figure is only for information."""


@dataclass
class Result:
    """An expectation that fails is noted, and the check goes on to measure the rest."""

    name: str
    findings: list[Finding] = field(default_factory=list)
    skipped: str | None = None
    seconds: float = 0

    def note(self, label: str, figure: object) -> None:
        self.findings.append(Finding(label, str(figure), None))

    def expect(self, label: str, ok: bool, figure: object) -> None:
        self.findings.append(Finding(label, str(figure), ok))

    def equal(self, label: str, measured: object, expected: object) -> None:
        ok = measured == expected
        self.expect(label, ok, measured if ok else f"{measured}, expected {expected}")

    def near(self, label: str, measured: float, reference: float, tolerance: float) -> None:
        """Expects a relative error of at most `tolerance`."""
        error = measured / reference - 1 if reference else float("inf")
        figure = f"{measured:.6g} against {reference:.6g} ({error:+.2%})"
        self.expect(label, abs(error) <= tolerance, figure)

    def share(self, label: str, part: float, whole: float, at_least: float) -> None:
        """Expects `part` to be a large enough share of a `whole` that is not empty."""
        if whole:
            self.expect(label, part / whole >= at_least, f"{part / whole:.3%}")
        else:
            self.expect(label, False, "nothing was recorded")

    @property
    def status(self) -> str:
        if self.skipped:
            return "skipped"
        return "failed" if any(finding.ok is False for finding in self.findings) else "passed"

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.status.upper()} ({self.skipped or f'{self.seconds:.0f} s'})"]
        for finding in self.findings:
            mark = {True: "ok", False: "FAIL", None: ""}[finding.ok]
            figure = textwrap.indent(finding.figure, " " * 9).strip()
            lines.append(f"  {mark:4} {finding.label}: {figure}")
        return "\n".join(lines)
