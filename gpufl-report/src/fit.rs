//! Cuts and wraps text to a number of terminal columns.

use std::borrow::Cow;
use std::collections::BTreeSet;

use gpufl_query::group_by;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The terminal columns that `text` takes.
pub fn width(text: &str) -> usize {
    UnicodeWidthStr::width(text)
}

/// `text` in at most `columns`. The middle goes, since names differ at either end.
pub fn fit(text: &str, columns: usize) -> Cow<'_, str> {
    if width(text) <= columns {
        return Cow::Borrowed(text);
    }
    // Many kernels have one long name, and only their template arguments say what they do.
    let template = text.find('<').filter(|_| text.ends_with(['>', ']']));
    let Some((name, arguments)) = template.map(|at| text.split_at(at)) else {
        return without_middle(text, columns, columns.saturating_sub(1) * 3 / 5);
    };
    let room = columns.saturating_sub(width(arguments)).max(columns / 4);
    let name = without_middle(name, room, room);
    let room = columns.saturating_sub(width(&name));
    let arguments = without_middle(arguments, room, room.saturating_sub(1) / 2);
    Cow::Owned(format!("{name}{arguments}"))
}

/// `text` in at most `columns`, of which its beginning has at most `head_room`.
fn without_middle(text: &str, columns: usize, head_room: usize) -> Cow<'_, str> {
    if width(text) <= columns {
        return Cow::Borrowed(text);
    }
    let Some(room) = columns.checked_sub(1) else {
        return Cow::Borrowed("");
    };
    let head = bytes_within(text.chars(), head_room.min(room));
    let tail = bytes_within(text.chars().rev(), room.saturating_sub(head_room));
    Cow::Owned(format!("{}…{}", &text[..head], &text[text.len() - tail..]))
}

/// Like [`fit`] for each of `texts`. Those that it would make the same keep where they differ.
pub fn fit_apart(texts: &[&str], columns: usize) -> Vec<String> {
    let mut fitted = Vec::from_iter(texts.iter().map(|text| fit(text, columns).into_owned()));
    for (_, mut places) in group_by(fitted.iter().cloned().zip(0usize..)) {
        while let Some(cut) = from_difference(places.iter().map(|at| texts[*at]), columns) {
            for (at, text) in places.iter().zip(&cut) {
                fitted[*at].clone_from(text);
            }
            // They may now look like others, which must then be cut with them.
            let (cut, known) = (
                BTreeSet::from_iter(cut),
                BTreeSet::from_iter(places.clone()),
            );
            places.extend(
                (0..texts.len()).filter(|at| !known.contains(at) && cut.contains(&fitted[*at])),
            );
            if places.len() == known.len() {
                break;
            }
        }
    }
    fitted
}

/// `texts` without most of the beginning that they share, if they differ and that saves room.
fn from_difference<'a>(
    texts: impl Iterator<Item = &'a str> + Clone,
    columns: usize,
) -> Option<Vec<String>> {
    let (first, last) = (texts.clone().min()?, texts.clone().max()?);
    let shared = first.chars().zip(last.chars()).take_while(|(a, b)| a == b);
    let shared = &first[..shared.map(|(c, _)| c.len_utf8()).sum()];
    let head = &shared[..bytes_within(shared.chars(), columns / 3)];
    // The rest begins with a whole word, unless that would push the difference out again.
    let word = shared.rsplit(|c: char| !c.is_alphanumeric()).next();
    let word = word.filter(|word| width(word) <= columns / 4);
    let from = shared.len() - word.map_or(0, str::len);
    (first != last && from > head.len() && columns >= 3).then(|| {
        let rests = Vec::from_iter(texts.map(|text| &text[from..]));
        let rests = fit_apart(&rests, columns.saturating_sub(width(head) + 1));
        Vec::from_iter(rests.iter().map(|rest| format!("{head}…{rest}")))
    })
}

fn bytes_within(chars: impl Iterator<Item = char>, columns: usize) -> usize {
    let mut used = 0;
    chars
        .take_while(|c| {
            // A variation selector has no width of its own, but can widen what it follows.
            used += c.width().unwrap_or(0).max(1);
            used <= columns
        })
        .map(char::len_utf8)
        .sum()
}

/// `text` broken at spaces into lines of at most `columns`. A longer word is split.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let mut lines = Vec::new();
    let mut line = String::new();
    for mut word in text.split(' ').filter(|word| !word.is_empty()) {
        if !line.is_empty() && width(&line) + 1 + width(word) > columns {
            lines.push(std::mem::take(&mut line));
        }
        while width(word) > columns.max(2) {
            let (head, rest) = word.split_at(bytes_within(word.chars(), columns.max(3)));
            lines.push(head.into());
            word = rest;
        }
        if !line.is_empty() {
            line.push(' ');
        }
        line.push_str(word);
    }
    lines.extend((!line.is_empty()).then_some(line));
    lines
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::escape::plain;

    #[test]
    fn fitting_keeps_both_ends() {
        assert_eq!(fit("forward (model.py:120)", 16), "forward (…y:120)");
    }

    #[test]
    fn fitting_keeps_what_tells_kernels_apart() {
        let add = "vectorized_elementwise_kernel<CUDAFunctor_add, float>";
        assert_eq!(fit(add, 36), "vectorized_…<CUDAFunctor_add, float>");
        let product = "vectorized_elementwise_kernel<BFloat16, MulFunctor, float> [AUnaryFunctor]";
        assert_eq!(
            fit(product, 41),
            "vectorize…<BFloat16, MulF…[AUnaryFunctor]"
        );
        let products = [
            "nvjet_sm90_tst_128x128_64x6_1x2_h_bz_coopB_bias_TNT",
            "nvjet_sm90_tst_128x128_64x6_2x1_v_bz_coopB_bias_TNT",
            "nvjet_sm90_tst_128x128_64x6_2x1_v_bz_coopB_bias_TNT",
        ];
        let fitted =
            ["1x2_h", "2x1_v", "2x1_v"].map(|it| format!("nvjet_sm90…{it}_bz_co…bias_TNT"));
        assert_eq!(fit_apart(&products, 31), fitted);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn texts_that_are_kept_apart_fit(
            middles in prop::collection::vec("[ab_<語]{0,30}", 1..8),
            columns in 0usize..40,
        ) {
            let texts = Vec::from_iter(middles.iter().map(|it| format!("shared_beginning_{it}_shared_end>")));
            let fitted = fit_apart(&Vec::from_iter(texts.iter().map(String::as_str)), columns);
            prop_assert!(fitted.iter().all(|text| width(text) <= columns));
        }

        #[test]
        fn text_fits_its_columns(text in any::<String>(), columns in 3usize..40) {
            let text = plain(&text);
            prop_assert!(width(&fit(&text, columns)) <= columns);
            let lines = wrap(&text, columns);
            prop_assert!(lines.iter().all(|line| width(line) <= columns));
            prop_assert_eq!(lines.concat().replace(' ', ""), text.replace(' ', ""));
        }
    }
}
