//! Sums, groups and ranks the items of an iterator.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;

/// Adds up the values of equal keys.
pub fn sum_by<K: Ord, V: Default + AddAssign>(
    items: impl IntoIterator<Item = (K, V)>,
) -> BTreeMap<K, V> {
    let mut sums = BTreeMap::<K, V>::new();
    for (key, value) in items {
        *sums.entry(key).or_default() += value;
    }
    sums
}

/// The key whose values add up to the most.
pub fn heaviest<K: Ord>(items: impl IntoIterator<Item = (K, u64)>) -> Option<K> {
    let sums = sum_by(
        items
            .into_iter()
            .map(|(key, value)| (key, u128::from(value))),
    );
    sums.into_iter()
        .min_by_key(|(_, sum)| Reverse(*sum))
        .map(|(key, _)| key)
}

/// A saturating sum, since a profiled process can claim any duration.
pub fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// The middle value, or the lower of the two in the middle. It is zero if there are none.
pub fn median(values: impl IntoIterator<Item = u64>) -> u64 {
    let mut values = Vec::from_iter(values);
    match values.len() {
        0 => 0,
        count => *values.select_nth_unstable((count - 1) / 2).1,
    }
}

/// `items` with the greatest first. Equal ones keep their order.
pub fn ranked<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| Reverse(size(item)));
    items
}

/// Collects the values of equal keys.
pub fn group_by<K: Ord, V>(items: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    for (key, value) in items {
        groups.entry(key).or_default().push(value);
    }
    groups
}
