//! Unwinding of optimized code that has no frame pointers.

use std::collections::BTreeSet;

use gpufl_abi::maps::SLOT_FRAME_POINTER;
use gpufl_stacks::{Check, End, FileCache, MAX_FRAMES, Missing, Stack, Unwinder};

use crate::harness::{Program, Snapshot, build, first_snapshot, first_stack, names};

const IS_ARM64: bool = cfg!(target_arch = "aarch64");
/// How many addresses on the stack it takes to leave a function that has realigned it.
const REALIGNED_CHECKS: usize = if IS_ARM64 { 1 } else { 2 };

fn shape(arguments: &[&str]) -> Stack {
    first_stack(&build("shapes.c", &["-g"]), arguments)
}

#[track_caller]
fn assert_whole(stack: &Stack, leaf_end: &[&str]) {
    let names = names(stack);
    assert_eq!(names[..leaf_end.len().min(names.len())], *leaf_end);
    assert_eq!((stack.end, stack.missing), (End::Root, None), "{names:?}");
}

pub fn passes(snapshot: &Snapshot, checks: &[Check]) -> bool {
    checks.iter().all(|check| {
        let value = match check.slot {
            SLOT_FRAME_POINTER => Some(snapshot.registers.bp),
            slot => snapshot.slot(slot),
        };
        let base = if check.relative {
            snapshot.registers.sp
        } else {
            0
        };
        value.map(|value| value & gpufl_abi::address_mask())
            == Some(check.expected.wrapping_add(base))
    })
}

pub fn addresses(stack: &Stack) -> Vec<u64> {
    stack.frames.iter().map(|frame| frame.address).collect()
}

#[test]
fn deep_recursion_reaches_the_root_however_the_program_is_linked() {
    for flags in [
        &["-g"][..],
        &["-no-pie"],
        &["-static", "-Wl,--no-eh-frame-hdr"],
        &["-Wl,-z,noseparate-code"],
    ] {
        let stack = first_stack(&build("shapes.c", flags), &["recurse", "400"]);
        assert_whole(
            &stack,
            &[&["snapshot"][..], &["recurse"; 400], &["main"]].concat(),
        );
        assert_eq!(names(&stack).last().unwrap(), "_start");
        assert_eq!(stack.checks.len(), stack.frames.len() - 1);
        assert!(
            stack
                .frames
                .windows(2)
                .all(|pair| pair[0].stack.end == pair[1].stack.start)
        );
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn a_check_leaves_out_the_signature_of_a_return_address() {
    let (snapshot, space) = first_snapshot(&build("shapes.c", &["-g"]), &["recurse", "20"]);
    let stack = snapshot.unwind(&space);
    assert_whole(&stack, &["snapshot", "recurse"]);
    let is_signed = |check: &Check| snapshot.slot(check.slot) != Some(check.expected);
    assert!(
        stack.checks.iter().any(is_signed),
        "this test needs pointer authentication"
    );
    assert!(passes(&snapshot, &stack.checks));
}

#[test]
#[cfg(target_arch = "aarch64")]
fn an_unknown_link_register_costs_only_the_caller() {
    let program = build("shapes.c", &["-g", "-fno-omit-frame-pointer"]);
    let (mut snapshot, space) = first_snapshot(&program, &["recurse", "3"]);
    // As if `snapshot` had just called a function, and that had blocked.
    let code = space.find(0, snapshot.registers.ip).unwrap();
    let leaf = space.open(code).unwrap().symbol("use").unwrap();
    snapshot.registers.ip = code.start - code.offset + leaf.offset.unwrap();
    assert_whole(
        &snapshot.unwind(&space),
        &["use", "recurse", "recurse", "recurse", "main"],
    );
}

#[test]
fn a_stack_past_the_limit_keeps_its_leaf_end() {
    let stack = shape(&["recurse", "2000"]);
    assert_eq!((stack.end, stack.missing), (End::Truncated, None));
    assert_eq!(stack.frames.len(), MAX_FRAMES);
    assert_eq!(names(&stack)[..2], ["snapshot", "recurse"]);
}

#[test]
fn a_hole_in_the_copy_truncates_and_is_named() {
    let (snapshot, space) = first_snapshot(&build("shapes.c", &["-g"]), &["recurse", "20"]);
    let hole = snapshot.unwind(&space).checks[9].slot;
    let memory = |offset| snapshot.slot(offset).filter(|_| offset != hole);
    let stack = Unwinder::new().unwind(&space, None, 0, snapshot.registers, memory);
    assert_eq!(
        (stack.end, stack.missing),
        (End::Truncated, Some(Missing::Slot(hole)))
    );
    assert_eq!(stack.frames.len(), 10);
}

#[test]
fn a_signal_frame_leads_to_the_exact_instruction() {
    let stack = shape(&["signal"]);
    assert_whole(&stack, &["snapshot", "on_signal"]);
    assert_eq!(names(&stack)[3..5], ["traps_at_entry", "main"]);
    let is_return: Vec<_> = stack.frames[..5]
        .iter()
        .map(|frame| frame.is_return)
        .collect();
    assert_eq!(is_return, [false, true, false, false, true]);
}

#[test]
fn a_call_that_ends_its_function_belongs_to_it() {
    assert_whole(
        &shape(&["noreturn"]),
        &["snapshot", "never_returns", "ends_in_call", "main"],
    );
}

#[test]
fn generated_code_is_crossed_by_its_frame_pointer() {
    assert_whole(
        &shape(&["jit"]),
        &["snapshot", "[anonymous]", "run_generated", "main"],
    );
    let stack = shape(&["bare-jit"]);
    assert_eq!(names(&stack), ["snapshot", "[anonymous]"]);
    assert_eq!(stack.end, End::Failed);
}

#[test]
fn checks_recognise_each_call_site_in_any_thread_and_no_other() {
    let mut program = Program::start(&build("shapes.c", &["-g"]), &["threads"]);
    let mut seen = Vec::new();
    while let Some(snapshot) = program.snapshot() {
        let stack = snapshot.unwind(&program.space(&FileCache::new()));
        seen.push((snapshot, stack));
    }
    let sites: [&[&str]; 5] = [
        &["site_a"],
        &["with_data_in_rbp", "site_b"],
        &["with_data_in_rbp", "site_b", "with_alloca", "site_c"],
        &["with_data_in_rbp", "site_b", "with_alloca", "site_d"],
        &["site_a", "realigned", "site_e"],
    ];
    assert_eq!(seen.len(), 20);
    assert_ne!(seen[0].0.registers.sp, seen[10].0.registers.sp);
    for (index, (_, stack)) in seen.iter().enumerate() {
        assert_whole(
            stack,
            &[&["snapshot"], sites[index % 5], &["thread_main"]].concat(),
        );
        // The C library's own frames may add some.
        let count = |stack: &Stack| stack.checks.iter().filter(|check| check.relative).count();
        let relative = count(stack) - count(&seen[0].1);
        assert_eq!(
            relative,
            [0, 0, 1, 1, REALIGNED_CHECKS][index % 5],
            "{:x?}",
            stack.checks
        );
        for (other, (snapshot, _)) in seen.iter().enumerate() {
            assert_eq!(passes(snapshot, &stack.checks), index % 5 == other % 5);
        }
    }
}

#[test]
fn every_instruction_unwinds_through_the_plt_the_binder_and_the_vdso() {
    let mut program = Program::start(&build("shapes.c", &["-g"]), &["step"]);
    let mut next = program.snapshot();
    let space = program.space(&FileCache::new());
    let mut unwinder = Unwinder::new();
    let mut leaves = BTreeSet::new();
    let (mut steps, mut lost) = (0, Vec::new());
    while let Some(snapshot) = next {
        let stack = unwinder.unwind(&space, None, 0, snapshot.registers, |offset| {
            snapshot.slot(offset)
        });
        let names = names(&stack);
        let leaf = stack.frames[0].module.as_ref().unwrap().name().to_owned();
        // On x86-64 the binder keeps its CFA in rbx, which is known only once a callee has saved it. On
        // arm64 its table leaves out what the PLT has pushed, so unwinding ends in its caller.
        if stack.end == End::Failed {
            let last = stack.frames.iter().rev().take(if IS_ARM64 { 2 } else { 1 });
            let mut modules = last.filter_map(|frame| frame.module.as_ref());
            if !modules.any(|module| module.name().starts_with("ld-")) {
                lost.push(names);
            }
        } else {
            assert_eq!(stack.end, End::Root, "{names:?}");
            let callers: Vec<_> = names
                .iter()
                .rev()
                .skip_while(|name| *name != "main")
                .collect();
            assert_eq!(callers[..2], ["main", "stepped"]);
            if let Some(depth) = callers.iter().position(|name| *name == "stepped_leaf") {
                assert_eq!(
                    callers[2..depth],
                    ["with_alloca", "stepped_middle", "with_data_in_rbp"]
                );
            }
            leaves.insert(leaf.split(['.', '-']).next().unwrap().to_owned());
            steps += 1;
        }
        next = program.snapshot();
    }
    assert_eq!(Vec::from_iter(leaves), ["[vdso]", "ld", "libc", "shapes"]);
    assert!(steps > if IS_ARM64 { 100 } else { 500 }, "{steps}");
    // On arm64 the PLT has no table, and the four instructions that enter the binder have moved the stack.
    let in_plt = |names: &Vec<String>| names[0].starts_with("shapes+");
    let most = if IS_ARM64 { 4 } else { 0 };
    assert!(lost.len() <= most && lost.iter().all(in_plt), "{lost:?}");
}
