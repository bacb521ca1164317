//! Argument specs, as compilers write them.
#![cfg(feature = "trace")]

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use usdt::parse_arguments;

#[cfg(target_arch = "x86_64")]
const FORMS: &[(&str, u64)] = &[
    ("8@%rax", 0x18f0),
    ("%rdi", 0x68f0),
    ("1@%al", 0xf0),
    ("-1@%al", -0x10i64 as u64),
    ("1@%ah", 0x18),
    ("2@%r9w", 0xa8f0),
    ("-4@$-5", -5i64 as u64),
    ("4@$-1", 0xffff_ffff),
    ("8@$0x10", 16),
    ("8@(%rsp)", 0x88f0),
    ("8@-16(%rbp)", 0x78e0),
    ("8@8(%rax,%rdx,4)", 8 + 0x18f0 + 4 * 0x28f0),
    ("8@8(%rax, %rdx)", 8 + 0x18f0 + 0x28f0),
    ("8@(,%rdx,8)", 8 * 0x28f0),
    ("8@counter(%rip)", 0x70000),
    ("8@16+table(%rip)", 0x70010),
    ("8@table-8(%rax)", 0x70000 - 8 + 0x18f0),
    ("8f@%xmm1", 0x138f0),
];
#[cfg(target_arch = "x86_64")]
const FAULTS: &[(&str, &str)] = &[
    ("3@%rax", "size"),
    ("8@%zz", "register"),
    ("8@(%rax", "parenthesis"),
    ("8@", "no operand"),
    ("8@(%rax,%rbx,3)", "scale"),
    ("8@$x", "constant"),
    ("8@a+b", "offset"),
];

#[cfg(target_arch = "aarch64")]
const FORMS: &[(&str, u64)] = &[
    ("8@x0", 0x18f0),
    ("x5", 0x68f0),
    ("-1@w0", -0x10i64 as u64),
    ("8@xzr", 0),
    ("-4@-5", -5i64 as u64),
    ("8@#0x10", 16),
    ("8@[sp]", 0x208f0),
    ("8@[x29, -16]", 0x1e8e0),
    ("8@[x0, #8]", 0x18f8),
    ("8@[x0, x1]", 0x18f0 + 0x28f0),
    ("8f@v1", 0x428f0),
];
#[cfg(target_arch = "aarch64")]
const FAULTS: &[(&str, &str)] = &[
    ("3@x0", "size"),
    ("8@x31", "register"),
    ("8@[x0", "bracket"),
    ("8@", "no operand"),
    ("8@[x0,#:lo12:counter]", "offset"),
];

/// Register `n` holds `0x1000 × (n + 1) + 0x8f0`, memory holds its address, and symbols are at 0x70000.
fn value(spec: &str) -> u64 {
    let [argument] = &parse_arguments(spec).unwrap()[..] else {
        panic!("{spec} is not one argument")
    };
    argument
        .decode(
            |n| Some(0x1000 * (u64::from(n) + 1) + 0x8f0),
            |address, _| Some(address),
            |_| Some(0x70000),
        )
        .unwrap()
}

#[test]
fn every_form_of_operand_is_decoded() {
    for &(spec, expected) in FORMS {
        assert_eq!(value(spec), expected, "{spec}");
    }
}

#[test]
fn a_bad_spec_is_named_with_its_fault() {
    for &(spec, fault) in FAULTS {
        let error = parse_arguments(&format!("{} {spec}", FORMS[0].0))
            .unwrap_err()
            .to_string();
        assert!(error.contains(spec) && error.contains(fault), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_at_most_one_argument_per_word(specs in r"[-+@%$#()\[\], 0-9a-fxr.é]{0,24}") {
        if let Ok(arguments) = parse_arguments(&specs) {
            prop_assert!(arguments.len() <= specs.split_whitespace().count());
        }
    }
}
