//! Finds after how many calls a job repeats itself, so that windows can cover each part of its step alike.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::schedule::scramble;

/// A hash of what each recent call launched.
static MARKS: [AtomicU16; 1 << 15] = [const { AtomicU16::new(0) }; 1 << 15];
/// The latest calls may not have left their marks yet.
const UNSETTLED: u64 = 8;

#[inline(always)]
pub fn note(call: u64, handle: u64) {
    MARKS[call as usize % MARKS.len()].store(scramble(handle) as u16, Relaxed);
}

/// The period of the calls before this one, if they have one.
pub fn before(call: u64) -> Option<u64> {
    let calls = call.saturating_sub(MARKS.len() as u64)..call.saturating_sub(UNSETTLED);
    let mark = |call| MARKS[call as usize % MARKS.len()].load(Relaxed);
    find(&calls.rev().map(mark).collect::<Vec<_>>())
}

/// The period of the longest start of `marks` that repeats itself, if that is at least half of them.
/// It is the prefix function of Knuth, Morris and Pratt.
fn find(marks: &[u16]) -> Option<u64> {
    let (mut borders, mut found) = (vec![0u16; marks.len()], None);
    for index in 1..marks.len() {
        let mut border = usize::from(borders[index - 1]);
        while border > 0 && marks[index] != marks[border] {
            border = borders[border - 1].into();
        }
        border += usize::from(marks[index] == marks[border]);
        borders[index] = border as u16;
        let period = index + 1 - border;
        if border >= period && 2 * index >= marks.len() {
            found = Some(period as u64);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(len: u64) -> Vec<u16> {
        (0..len).map(|index| scramble(index) as u16).collect()
    }

    #[test]
    fn the_step_is_found_and_not_its_layers() {
        let step = [[1, 2, 3].repeat(12), [4, 5].repeat(12), vec![6]].concat();
        for phase in 0..step.len() {
            assert_eq!(find(&step.repeat(5)[phase..]), Some(61));
        }
        assert_eq!(find(&[step.repeat(5), noise(200)].concat()), Some(61));
        assert_eq!(find(&[7; 100]), Some(1));
    }

    #[test]
    fn a_job_that_seldom_repeats_itself_has_none() {
        assert_eq!(find(&[]), None);
        assert_eq!(find(&noise(1000)), None);
        assert_eq!(find(&[[1, 2].repeat(50), noise(1000)].concat()), None);
    }
}
