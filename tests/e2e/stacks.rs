//! Native stacks with no frame pointers, and their names.

use gpufl_tests::workload::Workload;
use nix::sys::signal::Signal;

use crate::support::{
    Recording, Running, Session, assert_mentions, built, line_of, program, totals,
};

/// The one stack of a recording, as frames.
fn only_stack(recording: &Recording) -> Vec<String> {
    let profile = recording.profile("launches");
    assert_eq!(profile.len(), 1, "{profile:?}");
    let (stack, _) = profile.first_key_value().unwrap();
    stack.split(';').map(String::from).collect()
}

fn plugin(site: &str) -> Workload {
    Workload::library("plugin.c", "libplugin.so").flags(&format!("-DSITE={site}"))
}

#[test]
fn deep_and_large_stacks_reach_their_root() {
    let session = Session::new();
    for (frames, bytes) in [(300, 16), (12, 8192)] {
        let shape = [frames, bytes].map(|n: usize| n.to_string());
        let recording = session.record(&[&program("stacks.cpp"), "deep", &shape[0], &shape[1]]);
        let descent = "descend;".repeat(frames);
        let stack = format!("main;deep;{descent}leaf;cuLaunchKernel;deep");
        assert_eq!(recording.profile("launches"), totals([(stack, 3)]));
    }
}

#[test]
fn a_stack_beyond_the_limit_keeps_its_leaf_end() {
    let session = Session::new();
    for (frames, bytes, kept) in [("20000", "16", 256), ("200", "8192", 12)] {
        let recording = session.record(&[&program("stacks.cpp"), "deep", frames, bytes]);
        let stack = only_stack(&recording);
        let (middle, leaf_end) = stack[1..].split_at(stack.len() - 4);
        assert_eq!(stack[0], "[truncated]");
        assert_eq!(leaf_end, ["leaf", "cuLaunchKernel", "deep"]);
        assert!(middle.iter().all(|frame| frame == "descend"), "{stack:?}");
        assert!(middle.len() >= kept, "only {} frames", middle.len());
    }
}

#[test]
fn a_known_stack_is_not_taken_for_its_twin() {
    let recording = Session::new().record(&[&program("stacks.cpp"), "twins"]);
    let descent = "descend;".repeat(20);
    let through = |side| format!("main;twins;{side};{descent}leaf;cuLaunchKernel;twin");
    assert_eq!(
        recording.profile("launches"),
        totals([(through("left"), 1750), (through("right"), 250)])
    );
}

#[test]
fn a_stack_continues_through_a_signal_handler() {
    let recording = Session::new().record(&[&program("stacks.cpp"), "signalled"]);
    let stack = only_stack(&recording).join(";");
    assert!(stack.starts_with("main;signalled;"), "{stack}");
    assert!(
        stack.ends_with(";handler;leaf;cuLaunchKernel;signalled"),
        "{stack}"
    );
}

#[test]
fn a_stack_continues_through_another_tools_return_probes() {
    let session = Session::new().with_ebpf(true);
    // No other process maps this copy, so the probes reach only the job.
    let job = session.copy_in(program("launches.c"));
    let script = format!(
        r#"uretprobe:{job}:serve, uretprobe:{job}:launch_named {{ @returns = count(); }}
           interval:ms:100 {{ printf("attached\n"); }}"#
    );
    let mut bpftrace = std::process::Command::new("bpftrace");
    let mut tracer = Running::start(bpftrace.args(["-q", "-B", "line", "-e", &script]));
    tracer.expect("attached");
    let mut record = session.start_record(&[], &[&job, "serve"]);
    record.expect("ready");
    record.ask("probed 5");
    let recording = session.recording(record.finish().succeeded());
    let stack = "main;serve;launch_named;cuLaunchKernel;probed";
    assert_eq!(recording.profile("launches"), totals([(stack, 5)]));
    tracer.signal(Signal::SIGINT);
    assert_mentions(&tracer.finish().succeeded().stdout, &["@returns: 2\n"]);
}

#[test]
fn dwarf_gives_lines_and_inlined_frames_wherever_it_is_kept() {
    let session = Session::new();
    let with_dwarf = Workload::program("stacks.cpp").flags("-g");
    let split = "objcopy --only-keep-debug --compress-debug-sections stacks stacks.debug
                 objcopy --strip-all --add-gnu-debuglink=stacks.debug stacks";
    let frames = [("forward", false), ("outer", true), ("inner", true)].map(|(name, inlined)| {
        let line = line_of("stacks.cpp", name);
        format!("model::Layer<float>::{name}|stacks.cpp|{line}|{inlined}")
    });
    for workload in [with_dwarf.clone(), with_dwarf.then(split)] {
        let recording = session.record(&[&built(workload), "inlines"]);
        let found = recording.sql(
            "SELECT split_part(f.function, '(', 1), parse_filename(f.file), f.line, f.inlined
             FROM (SELECT unnest(frames[-4:-2]) AS f FROM kernels JOIN stacks USING (stack_id))",
        );
        assert_eq!(found, frames);
    }
}

#[test]
fn a_stripped_library_shows_exported_names_and_offsets() {
    let stripped =
        plugin("hidden").then("nm -S libplugin.so > libplugin.so.symbols; strip libplugin.so");
    let library = built(stripped);
    let recording = Session::new().record(&[&program("stacks.cpp"), "plugins", &library]);
    let stack = only_stack(&recording);
    assert_eq!(stack[..3], ["main", "plugins", "plugin_run"]);
    assert_eq!(stack[4..], ["cuLaunchKernel", "plugged"]);

    let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
    let offset = hex(stack[3].strip_prefix("libplugin.so+0x").expect(&stack[3]));
    let symbols = std::fs::read_to_string(library + ".symbols").unwrap();
    let hidden = symbols.lines().find(|l| l.ends_with(" hidden")).unwrap();
    let (start, size) = (hex(&hidden[..16]), hex(&hidden[17..33]));
    assert!(
        (start..start + size).contains(&offset),
        "{offset:x}: {hidden}"
    );
}

#[test]
fn a_library_that_takes_the_address_of_an_unloaded_one_has_its_own_names() {
    let (one, two) = (built(plugin("site_one")), built(plugin("site_two")));
    let recording = Session::new().record(&[&program("stacks.cpp"), "plugins", &one, &two, &one]);
    let addresses = recording.run.stdout.lines().take(3).collect::<Vec<_>>();
    assert_eq!(addresses, [addresses[0]; 3], "the loader chose new places");
    let through = |site| format!("main;plugins;plugin_run;{site};cuLaunchKernel;plugged");
    assert_eq!(
        recording.profile("launches"),
        totals([(through("site_one"), 200), (through("site_two"), 100)])
    );
}

#[test]
fn a_replaced_library_has_its_own_names_even_before_gpufl_notices() {
    let (one, two) = (built(plugin("site_one")), built(plugin("site_two")));
    let session = Session::new();
    // The job stops gpufl once the first library's stack is known, and it goes on only at the end.
    let script = r#""$0" plugins "$1" "$1" "$2" | { read a; read b; kill -STOP $PPID; cat; }; kill -CONT $PPID"#;
    let job = ["sh", "-c", script, &program("stacks.cpp"), &one, &two];
    let through = |site| format!("main;plugins;plugin_run;{site};cuLaunchKernel;plugged");
    assert_eq!(
        session.record(&job).profile("launches"),
        totals([(through("site_one"), 200), (through("site_two"), 100)])
    );
}

#[test]
fn a_200_ms_job_with_a_450_mb_library_has_symbols_within_the_memory_budget() {
    // Holes keep the file from taking its size on disk.
    let huge = plugin("in_huge").flags("-DHUGE");
    let library = built(huge.then("fallocate --dig-holes libplugin.so || true"));
    assert!(std::fs::metadata(&library).unwrap().len() >= 450_000_000);
    let recording = Session::new().record(&[&program("stacks.cpp"), "plugins", &library]);
    let stack = "main;plugins;plugin_run;in_huge;cuLaunchKernel;plugged";
    assert_eq!(recording.profile("launches"), totals([(stack, 100)]));
    let peak = recording.run.peak_bytes;
    assert!((1..300_000_000).contains(&peak), "gpufl took {peak} bytes");
}

#[test]
fn a_recording_needs_none_of_the_files_that_it_names() {
    let session = Session::new();
    let job = session.copy_in(program("launches.c"));
    let mut record = session.start_record(&[], &[&job, "serve"]);
    record.expect("ready");
    std::fs::remove_file(job).unwrap();
    record.ask("orphan 5");
    session.wait_for_kernels(&session.path("recording"), "orphan", 5);
    let recording = session.recording(record.finish().succeeded());
    let stack = "main;serve;launch_named;cuLaunchKernel;orphan";
    assert_eq!(recording.profile("launches"), totals([(stack, 5)]));
}
