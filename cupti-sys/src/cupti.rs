//! CUPTI's functions, results and versions.

use std::ffi::{CStr, c_char, c_void};

use crate::activity::{BufferCompleted, BufferRequested, PER_THREAD_BUFFERS, Record, Timestamp};
use crate::callback::Callback;

mirror! {
    const SUCCESS: u32 = 0 as "CUPTI_SUCCESS";
    const INVALID_PARAMETER: u32 = 1 as "CUPTI_ERROR_INVALID_PARAMETER";
    const MAX_LIMIT_REACHED: u32 = 12 as "CUPTI_ERROR_MAX_LIMIT_REACHED";
    const NOT_COMPATIBLE: u32 = 14 as "CUPTI_ERROR_NOT_COMPATIBLE";
    const NOT_INITIALIZED: u32 = 15 as "CUPTI_ERROR_NOT_INITIALIZED";
    const INSUFFICIENT_PRIVILEGES: u32 = 35 as "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES";
    const MULTIPLE_SUBSCRIBERS: u32 = 39 as "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED";
}

functions! {
    /// The functions of one CUPTI library.
    pub struct Cupti;
    required {
        get_version = "cuptiGetVersion"(*mut u32);
        get_result_string = "cuptiGetResultString"(u32, *mut *const c_char);
        get_timestamp = "cuptiGetTimestamp"(*mut u64);
        subscribe = "cuptiSubscribe"(*mut *mut c_void, Option<Callback>, *mut c_void);
        unsubscribe = "cuptiUnsubscribe"(*mut c_void);
        finalize = "cuptiFinalize"();
        enable_callback = "cuptiEnableCallback"(u32, *mut c_void, u32, u32);
        enable_all_callbacks = "cuptiEnableAllDomains"(u32, *mut c_void);
        register_buffers = "cuptiActivityRegisterCallbacks"(BufferRequested, BufferCompleted);
        enable_activity = "cuptiActivityEnable"(u32);
        disable_activity = "cuptiActivityDisable"(u32);
        get_attribute = "cuptiActivityGetAttribute"(u32, *mut usize, *mut c_void);
        set_attribute = "cuptiActivitySetAttribute"(u32, *mut usize, *mut c_void);
        flush_all = "cuptiActivityFlushAll"(u32);
        next_record = "cuptiActivityGetNextRecord"(*mut u8, usize, *mut *mut Record);
        dropped_records = "cuptiActivityGetNumDroppedRecords"(*mut c_void, u32, *mut usize);
        get_node_id = "cuptiGetGraphNodeId"(*mut c_void, *mut u64);
    }
    optional {
        flush_period = "cuptiActivityFlushPeriod"(u32);
        get_stream_id = "cuptiGetStreamIdEx"(*mut c_void, *mut c_void, u8, *mut u32);
        register_timestamp = "cuptiActivityRegisterTimestampCallback"(Timestamp);
    }
}

impl Cupti {
    /// Turns a kind of activity record on or off, and gives CUPTI's result.
    pub fn set_activity(&self, kind: u32, on: bool) -> u32 {
        let function = if on {
            self.enable_activity
        } else {
            self.disable_activity
        };
        // SAFETY: neither call takes a pointer.
        unsafe { function(kind) }
    }

    /// Whether each thread fills a buffer of its own. Before CUDA 12.3 none can.
    pub fn has_per_thread_buffers(&self) -> bool {
        let mut is_on = 0u8;
        // SAFETY: the attribute is one byte.
        unsafe { (self.get_attribute)(PER_THREAD_BUFFERS, &mut 1, (&raw mut is_on).cast()) };
        is_on != 0
    }

    /// Changes that, and gives CUPTI's result. No kind of record may be on.
    pub fn set_per_thread_buffers(&self, on: bool) -> u32 {
        // SAFETY: the attribute is one byte.
        unsafe {
            (self.set_attribute)(
                PER_THREAD_BUFFERS,
                &mut 1,
                &mut u8::from(on) as *mut u8 as _,
            )
        }
    }

    /// A result's name and number.
    pub fn describe(&self, result: u32) -> String {
        let mut name = std::ptr::null();
        // SAFETY: on success CUPTI stores a pointer to a static C string.
        unsafe {
            if (self.get_result_string)(result, &mut name) != SUCCESS || name.is_null() {
                return format!("error {result}");
            }
            format!("{} ({result})", CStr::from_ptr(name).to_string_lossy())
        }
    }
}

/// What `cuptiGetVersion` gives: a serial number up to CUDA 12, and `MMmmuu` from 13.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// CUDA 12.0, the oldest whose records these layouts fit. It shares its number with 11.8.
    pub const V12_0: Self = Self(18);
    /// CUDA 12.6.
    pub const V12_6: Self = Self(24);
    /// CUDA 12.9.
    pub const V12_9: Self = Self(27);
    /// CUDA 13.1.
    pub const V13_1: Self = Self(130_100);

    /// The CUDA major version that it belongs to.
    pub fn major(self) -> u32 {
        match self.0 {
            0..18 => 11,
            18..10_000 => 12,
            number => number / 10_000,
        }
    }
}

/// The CUDA release and the number, such as `CUDA 12.4, API version 22`.
impl std::fmt::Display for Version {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let minor = match self.0 {
            ..18 => return write!(formatter, "API version {}", self.0),
            18 | 19 => 0,
            number @ 20..=27 => number - 18,
            28..10_000 => 9,
            number => number / 100 % 100,
        };
        write!(
            formatter,
            "CUDA {}.{minor}, API version {}",
            self.major(),
            self.0
        )
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_name_their_release() {
        for (number, release) in [(18, "12.0"), (22, "12.4"), (28, "12.9"), (130_100, "13.1")] {
            let expected = format!("CUDA {release}, API version {number}");
            assert_eq!(Version(number).to_string(), expected);
        }
    }
}
