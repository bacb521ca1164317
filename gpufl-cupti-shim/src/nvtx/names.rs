//! Registered strings and domains. Their handles are indices, so a wild one is only unknown.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::{Map, new_map};

const MAX_NAMES: usize = 1 << 18;
const MAX_BYTES: usize = 16 << 20;

/// A string's or a domain's handle. Null is the empty string, and so the default domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(usize);

const OVERFLOW: Handle = Handle(MAX_NAMES);

/// Written once each and never freed, so that a push reads them without a lock.
static TEXTS: [AtomicPtr<&'static [u8]>; MAX_NAMES] = [const { AtomicPtr::new(null_mut()) }; _];

impl Handle {
    pub const DEFAULT: Self = Self(0);

    pub fn from_pointer(pointer: *const std::ffi::c_void) -> Self {
        Self(pointer.addr())
    }

    pub fn text(self) -> &'static [u8] {
        if self == OVERFLOW {
            return b"[too many names]";
        }
        let text = TEXTS.get(self.0).map(|text| text.load(Ordering::Acquire));
        // SAFETY: an entry is null, or a leaked box that is never written again.
        unsafe { text.unwrap_or_default().as_ref() }.map_or(&[], |text| text)
    }
}

pub struct Names {
    handles: Map<&'static [u8], Handle>,
    bytes: usize,
}

impl Names {
    pub const fn new() -> Self {
        Self {
            handles: new_map(),
            bytes: 0,
        }
    }

    /// Equal texts get one handle, which is how libraries come to share a domain.
    pub fn register(&mut self, text: &[u8]) -> Handle {
        if let Some(&handle) = self.handles.get(text) {
            return handle;
        }
        let handle = Handle(self.handles.len() + 1);
        if handle == OVERFLOW || self.bytes + text.len() > MAX_BYTES {
            return OVERFLOW;
        }
        let text: &'static [u8] = text.to_vec().leak();
        TEXTS[handle.0].store(Box::into_raw(Box::new(text)), Ordering::Release);
        self.handles.insert(text, handle);
        self.bytes += text.len();
        handle
    }
}
