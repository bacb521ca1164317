//! Gives each kernel of a recording a short name that no other has.
//!
//! One name alone does not say which of its words matter. So where several shorten to the same text,
//! each also gets the words in which it differs from the others, as in `gemm<float> [128]`.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::kernel_name::{shorten, words};
use crate::math::sums::group_by;

/// Kernels that this many words do not tell apart are numbered.
const MAX_WORDS: usize = 4;

/// The short names of a set of kernels.
#[derive(Debug, Default)]
pub struct ShortNames(HashMap<Arc<str>, String>);

/// A kernel that shares its shortened name.
struct Namesake<'a> {
    name: &'a Arc<str>,
    /// Its types and functors, which say more than numbers do, and then all of its words.
    words: [Vec<&'a str>; 2],
}

impl ShortNames {
    pub(crate) fn of(names: impl IntoIterator<Item = Arc<str>>) -> Self {
        let names = BTreeSet::from_iter(names);
        let mut all = HashMap::default();
        let mut taken = HashSet::default();
        for (short, group) in group_by(names.iter().map(|name| (shorten(name), name))) {
            let group = Vec::from_iter(group.into_iter().map(Namesake::new));
            for (name, mut words) in differences(group, Vec::new()) {
                words.retain(|word| !is_identifier(word) || !has_word(&short, word));
                let label = match words.is_empty() {
                    true => short.clone(),
                    false => format!("{short} [{}]", words.join(", ")),
                };
                let (mut unique, mut number) = (label.clone(), 1);
                while !taken.insert(unique.clone()) {
                    number += 1;
                    unique = format!("{label} ({number})");
                }
                all.insert(name.clone(), unique);
            }
        }
        Self(all)
    }

    /// The short name of a kernel, or of anything else that stands in a kernel's place.
    pub fn get(&self, name: &str) -> String {
        self.0.get(name).cloned().unwrap_or_else(|| shorten(name))
    }
}

impl<'a> Namesake<'a> {
    fn new(name: &'a Arc<str>) -> Self {
        let identifiers = words(name).filter(|word| is_identifier(word));
        let words = [identifiers.collect(), words(name).collect()];
        Self { name, words }
    }
}

fn has_word(text: &str, wanted: &str) -> bool {
    words(text).any(|word| word == wanted)
}

fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| c.is_alphabetic() || c == '_') && !matches!(word, "true" | "false")
}

/// Splits `group` at the first word in which its names differ, and each part again, until each name
/// is alone. It gives each name with the words that led to it, after those in `chosen`.
fn differences<'a>(
    group: Vec<Namesake<'a>>,
    chosen: Vec<&'a str>,
) -> Vec<(&'a Arc<str>, Vec<&'a str>)> {
    let place = (0..2).find_map(|list| {
        let lists = group.iter().map(|it| &it.words[list]);
        let longest = lists.clone().max_by_key(|words| words.len())?;
        let differs = |at: &usize| lists.clone().any(|it| it.get(*at) != longest.get(*at));
        Some((list, (0..longest.len()).find(differs)?))
    });
    let Some((list, at)) = place.filter(|_| chosen.len() < MAX_WORDS) else {
        return Vec::from_iter(group.iter().map(|it| (it.name, chosen.clone())));
    };
    let keyed = group
        .into_iter()
        .map(|it| (it.words[list].get(at).copied(), it));
    let parts = group_by(keyed).into_iter();
    Vec::from_iter(
        parts.flat_map(|(word, part)| differences(part, [&chosen, word.as_slice()].concat())),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn short<const N: usize>(names: [&str; N]) -> [String; N] {
        let all = ShortNames::of(names.map(Arc::from));
        names.map(|name| all.get(name))
    }

    #[test]
    fn a_type_tells_kernels_apart_before_a_number_does() {
        let fill = |width, kind| {
            format!("void at::vectorized<{width}, at::Fill<{kind}> >(int, at::Fill<{kind}>)")
        };
        assert_eq!(
            short([&fill(2, "long"), &fill(4, "int"), &fill(2, "int")]),
            ["[long]", "[int, 4]", "[int, 2]"].map(|end| format!("vectorized<Fill> {end}"))
        );
        assert_eq!(short([&fill(2, "long")]), ["vectorized<Fill>"]);
    }

    #[test]
    fn flags_overloads_namespaces_and_lambdas_tell_kernels_apart() {
        for (names, expected) in [
            (
                ["void f<a::T<64>, true>(P)", "void f<a::T<64>, false>(P)"],
                ["f<T> [true]", "f<T> [false]"],
            ),
            (
                ["saxpy(float*)", "saxpy(double*)"],
                ["saxpy [float]", "saxpy [double]"],
            ),
            (["fast::sum(int)", "sum(int)"], ["sum [fast]", "sum"]),
            (
                ["void f<g()::{lambda()#1}>()", "void f<g()::{lambda()#2}>()"],
                ["f<g> [#1]", "f<g> [#2]"],
            ),
            (["f(int*)", "f(int)"], ["f (2)", "f"]),
        ] {
            assert_eq!(short(names), expected);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn different_kernels_have_different_short_names(
            names in proptest::collection::btree_set("(void )?(a::)?f(<[ab12:,* ]{1,12}>)?\\([a1*]?\\)", 1..60)
        ) {
            let all = ShortNames::of(names.iter().map(|name| Arc::from(&**name)));
            let short = BTreeSet::from_iter(names.iter().map(|name| all.get(name)));
            proptest::prop_assert_eq!(short.len(), names.len());
        }
    }
}
