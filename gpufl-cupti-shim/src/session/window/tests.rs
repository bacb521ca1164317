//! A job's first window against made-up jobs, whose true calls are known.

use super::*;
use crate::clock::{MILLISECOND, SECOND};

const STANDS_FOR_NS: u64 = 17 * SECOND;

/// Each step launches for a while, and then waits until the step is over.
struct Job {
    calls_a_step: u64,
    call_ns: u64,
    counted_call_ns: u64,
    /// The part of that in the driver.
    in_driver_ns: u64,
    traced_call_ns: u64,
    /// The least time of a step, which the GPU sets.
    gpu_ns: u64,
}

impl Job {
    fn step_ns(&self, call_ns: u64) -> u64 {
        (self.calls_a_step * call_ns).max(self.gpu_ns)
    }

    /// The sum of the weights of its calls in `span`. A step began at time zero.
    fn run(&self, window: &Window, span: Range<u64>, call_ns: u64) -> u64 {
        let steps = (0..span.end).step_by(self.step_ns(call_ns) as usize);
        let calls =
            steps.flat_map(|at| (0..self.calls_a_step).map(move |call| at + call * call_ns));
        let weights = calls.filter(|at| span.contains(at)).filter_map(|at| {
            let weight = window.admit(1, at);
            window.time_call(at..at + self.in_driver_ns);
            weight
        });
        weights.map(u64::from).sum()
    }

    /// The estimate of a first window that begins at `at_ns`, over the true calls.
    fn estimate(&self, at_ns: u64, length_ns: u64) -> f64 {
        let part = |from, to| at_ns + from * length_ns..at_ns + to * length_ns;
        let window = Window::new(1);
        window.count_in(part(0, 2));
        self.run(&window, part(0, 2), self.counted_call_ns);
        window.try_in(part(2, 3));
        let mut sum = self.run(&window, part(2, 3), self.traced_call_ns);
        window.trace_in(
            part(3, 4),
            STANDS_FOR_NS,
            Factors::from_calls(&window.calls()),
        );
        sum += self.run(&window, part(3, 5), self.traced_call_ns);
        let steps = |ns: u64, call_ns| ns as f64 / self.step_ns(call_ns) as f64;
        let all = steps(STANDS_FOR_NS - 2 * length_ns, self.call_ns)
            + steps(2 * length_ns, self.traced_call_ns);
        sum as f64 / (all * self.calls_a_step as f64)
    }
}

#[test]
fn jobs_that_counting_and_tracing_both_slow_get_their_untraced_calls() {
    // Loops of launches on a fast host and a slow one, launch-bound training, decoding, and replays of a graph.
    for ([call_ns, counted_call_ns, in_driver_ns, traced_call_ns], bound) in [
        ([2680, 3030, 2800, 3980], 0.005),
        ([4000, 4600, 4300, 6500], 0.01),
        ([60_000, 62_500, 7000, 68_000], 0.01),
        ([19_053, 20_597, 4194, 23_738], 0.01),
        ([375_000, 379_000, 30_000, 430_000], 0.01),
    ] {
        let job = Job {
            calls_a_step: 40,
            call_ns,
            counted_call_ns,
            in_driver_ns,
            traced_call_ns,
            gpu_ns: 0,
        };
        let estimate = job.estimate(0, 100 * MILLISECOND);
        assert!((estimate - 1.0).abs() < bound, "{estimate} at {call_ns}");
    }
}

#[test]
fn a_host_that_runs_ahead_of_the_gpu_gets_its_calls_wherever_the_edges_fall() {
    let job = Job {
        calls_a_step: 520,
        call_ns: 20_000,
        counted_call_ns: 21_000,
        in_driver_ns: 5000,
        traced_call_ns: 25_000,
        gpu_ns: 52 * MILLISECOND,
    };
    for (at_ms, length_ms) in (0..52).step_by(4).flat_map(|at| [(at, 235), (at, 390)]) {
        let estimate = job.estimate(at_ms * MILLISECOND, length_ms * MILLISECOND);
        assert!(
            (estimate - 1.0).abs() < 0.025,
            "{estimate} at {at_ms} for {length_ms}"
        );
    }
}

#[test]
fn only_the_records_of_traced_calls_are_kept() {
    let window = Window::new(1);
    window.count_in(100..250);
    window.trace_in(300..400, 1025, Factors::from_calls(&new_map()));
    let weights = (0..500).filter_map(|time| window.admit(time, time.into()));
    assert_eq!(weights.sum::<u16>(), 1025);
    let keeps = |correlation| {
        window.keeps(&Execution {
            correlation,
            graph: 1,
            ..Execution::default()
        })
    };
    assert!((1..600).all(|id| keeps(id) == (300..400).contains(&id) && keeps(0) == keeps(id)));
    window.become_exact(700);
    assert_eq!(
        (window.admit(699, 699), window.admit(700, 700)),
        (None, Some(0))
    );
    assert!(!keeps(699) && keeps(700));
}
