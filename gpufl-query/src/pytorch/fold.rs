//! Folds the repeated layers of a model into one row each.

use std::sync::Arc;

use super::tables::ModuleTime;
use crate::math::sums::{group_by, ranked};

const ANY: &str = "*";

/// Sums the modules of one class whose paths differ only in their numbers, which become `*`. Each row
/// comes with the paths of the modules in it.
pub fn fold_repeated(modules: &[ModuleTime]) -> Vec<(ModuleTime, Vec<Arc<str>>)> {
    let is_number = |part: &str| part.bytes().all(|c| c.is_ascii_digit());
    let groups = group_by(modules.iter().map(|module| {
        let parts = module.path.split('.');
        let pattern = Vec::from_iter(parts.map(|part| if is_number(part) { ANY } else { part }));
        ((pattern, &module.class), module)
    }));
    let rows = groups.into_values().map(|group| {
        let mut sum = group[0].clone();
        let mut path = Vec::from_iter(group[0].path.split('.'));
        for module in &group[1..] {
            sum.time += module.time;
            sum.self_ns = sum.self_ns.saturating_add(module.self_ns);
            for (shared, part) in path.iter_mut().zip(module.path.split('.')) {
                *shared = if *shared == part { part } else { ANY };
            }
        }
        sum.path = path.join(".").into();
        (sum, group.iter().map(|it| it.path.clone()).collect())
    });
    ranked(rows, |(sum, _)| sum.time.total_ns())
}
