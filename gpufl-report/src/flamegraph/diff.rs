//! The differential flame graph: B's stacks, red where they grew and blue where they shrank.

use std::collections::BTreeMap;

use gpufl_query::diff::{Comparison, Pair};
use gpufl_query::units::change;
use inferno::flamegraph::color::Color;

use super::folded::Folded;
use super::path::{Naming, path};

/// A change of this much has the full colour.
const FULL_COLOUR: f64 = 0.5;

pub fn folded(comparison: &Comparison, group_by: &[String]) -> Folded {
    let names = |sample: &_| {
        Vec::from_iter(
            path(sample, group_by, Naming::Function)
                .into_iter()
                .map(|(_, name)| name),
        )
    };
    let stacks = comparison.sum_by(names);
    // Each frame shows the change of all that is under it, so a change can be followed from the root.
    let mut under = BTreeMap::<&[String], Pair>::new();
    for (stack, pair) in &stacks {
        (1..=stack.len()).for_each(|depth| *under.entry(&stack[..depth]).or_default() += *pair);
    }
    let mut folded = Folded::default();
    for (stack, pair) in stacks.iter().filter(|(_, pair)| pair.values[1] > 0.0) {
        let frames = Vec::from_iter((1..=stack.len()).map(|depth| {
            let (name, sum) = (&stack[depth - 1], under[&stack[..depth]]);
            let growth = sum.values[1] / sum.expected - 1.0;
            let verdict = if growth.is_finite() {
                change(growth)
            } else {
                "new".into()
            };
            (
                format!("{name} [{}{verdict}]", if sum.estimated { "~" } else { "" }),
                colour(growth),
            )
        }));
        folded.add(
            frames.iter().map(|(name, colour)| (name.as_str(), *colour)),
            pair.values[1] as u64,
        );
    }
    folded
}

fn colour(growth: f64) -> Color {
    const GREY: [f64; 3] = [232.0, 234.0, 238.0];
    let full = if growth > 0.0 {
        [248.0, 96.0, 88.0]
    } else {
        [88.0, 150.0, 248.0]
    };
    let strength = (growth.abs() / FULL_COLOUR).min(1.0).sqrt();
    let [red, green, blue] =
        std::array::from_fn(|at| (GREY[at] + (full[at] - GREY[at]) * strength) as u8);
    Color::new(red, green, blue)
}
