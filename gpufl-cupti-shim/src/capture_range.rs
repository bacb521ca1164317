//! The capture range: recording only while a range of a given name is open.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::control;

/// How many such ranges are open, on all threads.
static OPEN: AtomicU32 = AtomicU32::new(0);

#[inline]
pub fn is_outside() -> bool {
    control::has_capture_range() && OPEN.load(SeqCst) == 0
}

/// Opens the capture if this range is the one, and says so. [`close`] must then follow.
pub fn open(domain: &[u8], name: &[u8]) -> bool {
    let is_the_one = control::has_capture_range()
        && matches(
            gpufl_abi::text_field(&control::capture_range()),
            domain,
            name,
        );
    if is_the_one {
        OPEN.fetch_add(1, SeqCst);
    }
    is_the_one
}

pub fn close() {
    let _ = OPEN.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
}

pub fn reset() {
    OPEN.store(0, SeqCst);
}

fn matches(wanted: &[u8], domain: &[u8], name: &[u8]) -> bool {
    let rest = wanted.strip_prefix(name);
    rest.is_some_and(|rest| rest.is_empty() || rest.strip_prefix(b"@") == Some(domain))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_name_matches_in_any_domain_unless_one_is_given() {
        assert!(matches(b"step", b"", b"step") && matches(b"step", b"app", b"step"));
        assert!(matches(b"step@app", b"app", b"step") && matches(b"a@b", b"", b"a@b"));
        assert!(!matches(b"step@app", b"", b"step") && !matches(b"step", b"", b"ste"));
        assert!(!matches(b"step", b"", b"") && !matches(b"step", b"", b"steps"));
    }
}
