//! What must hold for any program, tried on loops that are put together at random.

use super::*;

const SEEDS: u64 = 24;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }
}

/// Runs the block that `seed` stands for. `chance` decides what differs from one turn to the next.
fn block(job: &mut Job, seed: u64, depth: u32, chance: &mut Random) {
    let mut code = Random(seed);
    for statement in 0..1 + code.below(4) {
        let (line, inner) = ((seed % 50 * 4 + statement) as u32, code.below(1 << 30));
        match code.below(if depth < 3 { 14 } else { 9 }) {
            0 => job.upload(line, 1 << 20, "pageable"),
            1 => job.wait(line),
            2 => job.launch_as(line, "gemm", MS, |it| it.tid = Some(inner as u32 % 3)),
            3 => job.launch(line, "gelu", chance.below(3 * MS)),
            4 => job.call(python("Net.forward", "/app/model.py", line), |job| {
                job.launch(line, "conv", MS)
            }),
            5 if inner % 3 == 0 => optimize(job),
            6 if chance.below(20) == 0 => compile(job, line, 30 * MS),
            7 if chance.below(10) == 0 => job.sleep(50 * MS),
            8 => job.stream = (inner % 2) as usize,
            9 => job.range("step", |job| block(job, inner, depth + 1, chance)),
            10 => job.call(python("generate", "/app/serve.py", line), |job| {
                block(job, inner, depth + 1, chance)
            }),
            11.. => (0..2 + inner % 6 + chance.below(2))
                .for_each(|_| block(job, inner, depth + 1, chance)),
            _ => {}
        }
    }
}

#[test]
fn phases_add_up_and_steps_do_not_overlap() {
    let mut with_steps = 0;
    for seed in 1..=SEEDS {
        let store = Store::of(|job| {
            let mut chance = Random(seed);
            job.launch(1, "fill", MS);
            (0..seed % 7 + 1).for_each(|_| block(job, seed * 7919, 0, &mut chance));
            job.sleep(MS);
        });
        let report = store.json(&["report"]);
        let sum = |rows: &str| -> u64 {
            let rows = list(&report[rows])
                .iter()
                .filter(|it| it["kind"] != "request");
            rows.map(|it| number(&it["total_ns"])).sum()
        };
        let steady = &report["steady_state"];
        if !steady.is_null() {
            with_steps += 1;
            assert_eq!(sum("phases"), report["wall_ns"], "{seed}");
            assert!(
                number(&steady["busy_ns"]) <= number(&report["totals"]["busy_ns"]),
                "{seed}"
            );
        }
        assert!(sum("steps") <= number(&report["wall_ns"]), "{seed}");
    }
    assert!(with_steps >= SEEDS / 3, "{with_steps}");
}
