//! Compiling at the start, again for a new shape, and without end.

use super::*;

#[test]
fn a_recompile_is_named_with_its_step() {
    let run = |first_ns, again_ns| {
        train(|job, number| match number {
            0 => busy(job, 12, DYNAMO, first_ns),
            40 => busy(job, 12, DYNAMO, again_ns),
            _ => {}
        })
    };
    let found = run(3 * SECOND, 2 * SECOND);
    assert_kinds(&found, &["compiling"]);
    assert_says(
        &found[0],
        &["torch.compile", "5.00 s", "step 40"],
        &["train.py:12", "dynamic=True"],
    );
    assert_eq!(found[0]["steps"], json!([40]));

    assert_eq!(number(&found[0]["at_stake_ns"]) / MS, 2000);
    assert_kinds(&run(30 * SECOND, 0), &[]);
}

#[test]
fn a_library_that_compiles_at_the_start_and_once_more_is_no_fault() {
    let found = train(|job, number| {
        busy(
            job,
            12,
            CUDNN,
            if number % 40 == 0 { 2 * SECOND } else { 0 },
        )
    });
    assert_kinds(&found, &[]);
}

#[test]
fn compiling_that_never_ends_is_a_cost_of_each_step() {
    for period in [1, 3] {
        let found = train(|job, number| {
            busy(
                job,
                12,
                CUDNN,
                if number % period == 0 { 50 * MS } else { 0 },
            )
        });
        assert_kinds(&found, &["compiling"]);
        assert_says(&found[0], &["cuDNN", "cudnn_attention"], &["sdpa_kernel"]);
        assert_eq!(found[0]["one_off"], false);
    }
}

#[test]
fn without_steps_only_a_call_that_keeps_compiling_is_a_fault() {
    let run = |times| {
        findings(|job| {
            // The work lies outside the loop, so there is no steady state.
            job.launch(2, "fill", SECOND);
            job.wait(2);
            for number in 0..times {
                busy(
                    job,
                    3,
                    &["backend_compile@jax/_src/compiler.py"],
                    3 * SECOND,
                );
                job.launch(3, &format!("fusion_{number}"), MS);
            }
        })
    };
    assert_kinds(&run(1), &[]);
    let found = run(12);
    assert_kinds(&found, &["compiling"]);
    assert_says(
        &found[0],
        &["XLA"],
        &["train.py:3", "JAX_EXPLAIN_CACHE_MISSES"],
    );
}
