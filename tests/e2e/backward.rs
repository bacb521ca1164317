//! Kernels from the autograd thread stand under the line that called `backward()`.

use gpufl_tests::workload::Workload;

use crate::support::{Session, built, line_of, python, script, totals};

/// A library with the outline of PyTorch's autograd engine.
pub fn engine() -> String {
    let library = Workload::library("torch_cpu.cpp", "libtorch_cpu.so");
    built(library.flags("-Wl,-soname,libtorch_cpu.so -fno-devirtualize"))
}

#[test]
fn backward_time_stands_under_the_line_that_asked_for_it() {
    let recording = Session::new().record(&[&python("3.12"), &script("backward.py"), &engine()]);

    let folded = recording.folded(&["--type", "launches"]);
    let backward = folded.iter().map(|(stack, &count)| {
        let Some((caller, engine)) = stack.split_once(";[backward];") else {
            return (stack.rsplit(';').next().unwrap().to_owned(), count);
        };
        assert!(engine.contains("Engine::evaluate_function"), "{stack}");
        assert!(engine.ends_with(";cuLaunchKernel;gradient"), "{stack}");
        assert!(!engine.contains(".py:"), "{stack}");
        let frame = caller.rsplit(';').find(|frame| frame.contains(".py:"));
        let (function, place) = frame.unwrap().split_once(' ').unwrap();
        let line = place.rsplit(':').next().unwrap().trim_end_matches(')');
        (format!("{function}:{line}"), count)
    });
    let from = |name| format!("train_{name}:{}", line_of("backward.py", name));
    assert_eq!(
        totals(backward),
        totals([
            (from("critic"), 150),
            (from("actor"), 50),
            ("forward".into(), 50),
            ("warm_up".into(), 1),
        ])
    );
    recording.assert_nothing_lost();
}
