//! Reading what the program passes to NVTX.

use std::borrow::Cow;
use std::ffi::c_void;

use cupti_sys::nvtx::{self as sys, EventAttributes, PayloadData};
use gpufl_abi::batch::{Payload, Range};

use super::names::Handle;
use super::xla;

/// The most bytes kept of a name. A domain and a range always fit in a `RangePath`.
pub const MAX_NAME: usize = 1000;

/// A name, which may point into the program's memory: it is good only until the callback returns.
pub type Text<'a> = Cow<'a, [u8]>;

/// A range or a mark as the program describes it.
pub struct Event<'a> {
    pub name: Text<'a>,
    /// Its category, colour and payload.
    pub looks: Range,
    /// The model's frames, in a range of XLA's.
    pub frames: &'static [u8],
    /// Its payload of the extension's kind, or null.
    pub data: *const PayloadData,
}

impl<'a> From<Text<'a>> for Event<'a> {
    fn from(name: Text<'a>) -> Self {
        let looks = Range::default();
        Self {
            name,
            looks,
            frames: b"",
            data: std::ptr::null(),
        }
    }
}

/// # Safety
/// `message` must be null, or what `message_type` says.
pub unsafe fn text<'a>(message_type: i32, message: *const c_void) -> Text<'a> {
    // SAFETY: each string is read up to its terminator at most. A handle is only an integer.
    unsafe {
        match message_type {
            _ if message.is_null() => Text::default(),
            sys::MESSAGE_ASCII => {
                let len = libc::strnlen(message.cast(), MAX_NAME);
                std::slice::from_raw_parts(message.cast(), len).into()
            }
            sys::MESSAGE_UNICODE => {
                let units = (0..).map(|index| message.cast::<u32>().add(index).read_unaligned());
                let mut text = String::new();
                for unit in units.take_while(|&unit| unit != 0) {
                    let character = char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER);
                    if text.len() + character.len_utf8() > MAX_NAME {
                        break;
                    }
                    text.push(character);
                }
                text.into_bytes().into()
            }
            sys::MESSAGE_REGISTERED => Handle::from_pointer(message).text().into(),
            _ => Text::default(),
        }
    }
}

/// Reads one of NVTX's structs, which begin with a version and their own size. What an older or
/// careless caller left out is zero.
///
/// # Safety
/// `T` must be such a struct, of integers and pointers, and `attributes` null or as long as it says.
pub unsafe fn read_sized<T>(attributes: *const c_void) -> T {
    // SAFETY: by the caller's promise. Only whole words are copied, so no pointer is cut in two.
    unsafe {
        let mut value: T = std::mem::zeroed();
        if !attributes.is_null() {
            let size = usize::from(attributes.cast::<u16>().add(1).read_unaligned());
            let len = size.min(size_of::<T>()) & !7;
            std::ptr::copy_nonoverlapping(attributes.cast::<u8>(), (&raw mut value).cast(), len);
        }
        value
    }
}

/// The `message_type` that stands for a whole `nvtxEventAttributes_t`.
pub const ATTRIBUTES: i32 = -1;
/// The `message_type` that stands for the payload extension's data, which is not decoded.
pub const PAYLOAD_DATA: i32 = -2;

/// # Safety
/// `argument` must be null, or what `form` says: a message type, or one of the two above.
pub unsafe fn read<'a>(form: i32, argument: *const c_void) -> Event<'a> {
    // SAFETY: by the caller's promise.
    unsafe {
        match form {
            ATTRIBUTES => {
                let attributes: EventAttributes = read_sized(argument);
                let data = match (attributes.payload_type, attributes.reserved0) {
                    (sys::PAYLOAD_EXTENDED, 1..) => attributes.payload as usize,
                    _ => 0,
                };
                let data = std::ptr::with_exposed_provenance(data);
                Event {
                    name: text(attributes.message_type, attributes.message),
                    looks: looks(&attributes),
                    frames: xla::frames(data).unwrap_or_default(),
                    data,
                }
            }
            PAYLOAD_DATA => Text::from(b"[payload]").into(),
            _ => text(form, argument).into(),
        }
    }
}

fn looks(attributes: &EventAttributes) -> Range {
    let (whole, low) = (attributes.payload, attributes.payload as u32);
    let (payload_type, payload) = match attributes.payload_type {
        sys::PAYLOAD_U64 => (Payload::Unsigned, whole),
        sys::PAYLOAD_I64 => (Payload::Signed, whole),
        sys::PAYLOAD_F64 => (Payload::Float, whole),
        sys::PAYLOAD_U32 => (Payload::Unsigned, low.into()),
        sys::PAYLOAD_I32 => (Payload::Signed, i64::from(low as i32) as u64),
        sys::PAYLOAD_F32 => (Payload::Float, f64::from(f32::from_bits(low)).to_bits()),
        _ => (Payload::None, 0),
    };
    let has_color = attributes.color_type == sys::COLOR_ARGB;
    Range {
        category: attributes.category,
        color: if has_color { attributes.color } else { 0 },
        has_color: has_color.into(),
        payload,
        payload_type: payload_type as u8,
        ..Range::default()
    }
}
