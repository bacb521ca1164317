use std::ffi::{CStr, CString};

use cupti_sys::nvtx::{MESSAGE_ASCII as A, MESSAGE_UNICODE as W};
use gpufl_abi::call::MAX_RANGE_PATH;

use super::event::{self, MAX_NAME};
use super::names::{Handle, Names};
use super::{api, lock, path_hash, stack, with_path};

fn push(domain: Handle, name: &str) {
    let name = CString::new(name).unwrap();
    // SAFETY: the name is a C string.
    unsafe { api::domain_push::<A>(domain, name.as_ptr().cast()) };
}

/// The path as eBPF reads it, with `/` for NUL.
fn path() -> String {
    with_path(|_, text| String::from_utf8_lossy(text).replace('\0', "/"))
}

#[test]
fn each_domain_nests_by_itself() {
    let nccl = lock().names.register(b"NCCL");
    push(Handle::DEFAULT, "step");
    push(nccl, "allreduce");
    push(Handle::DEFAULT, "inner");
    assert_eq!(path(), "/step/NCCL/allreduce//inner/");
    // The second pop has no push.
    api::domain_pop(nccl);
    api::domain_pop(nccl);
    assert_eq!(path(), "/step//inner/");
    api::domain_pop(Handle::DEFAULT);
    assert_eq!(path(), "/step/");
    api::domain_pop(Handle::DEFAULT);
    assert_eq!(path_hash(), 0);
}

#[test]
fn a_started_range_is_in_its_threads_path_until_any_thread_ends_it() {
    // SAFETY: each name is a C string.
    let start =
        |name: &CStr| unsafe { api::domain_start::<A>(Handle::DEFAULT, name.as_ptr().cast()) };
    let first = start(c"first");
    push(Handle::DEFAULT, "pushed");
    let second = start(c"second");
    api::domain_pop(Handle::DEFAULT);
    assert_eq!(path(), "/first//second/");
    std::thread::spawn(move || api::end(first)).join().unwrap();
    stack::refresh();
    assert_eq!(path(), "/second/");
    api::end(second);
    assert_eq!(path_hash(), 0);
}

#[test]
fn a_path_is_bounded_and_recovers_from_too_many_pushes() {
    let pushes = stack::MAX_DEPTH + 10;
    push(Handle::DEFAULT, "root");
    (0..pushes).for_each(|_| push(Handle::DEFAULT, &"x".repeat(5000)));
    assert_eq!(path(), format!("/root//{0}//{0}/", "x".repeat(MAX_NAME)));
    assert!(path().len() <= MAX_RANGE_PATH);
    (0..pushes).for_each(|_| _ = api::domain_pop(Handle::DEFAULT));
    assert_eq!(path(), "/root/");
}

#[test]
fn wide_strings_become_utf8() {
    let wide = ['é' as u32, 0xd800, '😀' as u32, 0];
    // SAFETY: the string is terminated.
    let text = unsafe { event::text(W, wide.as_ptr().cast()) };
    assert_eq!(&*text, "é\u{fffd}😀".as_bytes());
}

#[test]
fn attributes_are_read_only_as_far_as_their_size() {
    // Version 1 and size 16, a category, a colour; then a wild message pointer.
    let words: [u64; 6] = [1 | 16 << 16 | 7 << 32, 1 | 0xff << 32, 1, 5, A as u64, 1];
    // SAFETY: the attributes are as long as they say.
    let event = unsafe { event::read(event::ATTRIBUTES, words.as_ptr().cast()) };
    let looks = event.looks;
    assert_eq!((looks.category, looks.color, looks.payload), (7, 0xff, 0));
    assert!(event.name.is_empty());
}

#[test]
fn names_are_bounded_and_a_wild_handle_is_only_unknown() {
    let too_long = Names::new().register(&vec![b'x'; 17 << 20]);
    assert_eq!(too_long.text(), b"[too many names]");
    assert_eq!(Handle::from_pointer(c"".as_ptr().cast()).text(), b"");
}
