//! Reads dicts, lists, strings and types from a running interpreter.
//!
//! The program goes on meanwhile and is not trusted, so every length is bounded and any read may fail.

use std::cell::RefCell;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use gpufl_abi::python::{Module, TYPE_FLAGS, string_state};

use super::{Interpreter, decode_string};

const MAX_NAME_BYTES: usize = 128;
const MAX_ENTRIES: u64 = 1 << 14;
const MAX_LIST_ITEMS: u64 = 1 << 15;

/// Bits of `tp_flags`.
const HEAP_TYPE: u64 = 1 << 9;
const LIST_SUBCLASS: u64 = 1 << 25;
const STRING_SUBCLASS: u64 = 1 << 28;
const DICT_SUBCLASS: u64 = 1 << 29;
const TYPE_SUBCLASS: u64 = 1 << 31;

/// Offsets from the end of an object's header.
const TYPE_NAME: u64 = 8;
const TYPE_DICT: u64 = 248;
const FUNCTION_GLOBALS: u64 = 0;
/// The address of its values follows.
const DICT_KEYS: u64 = 16;

/// Copies from an address of the process, and gives how many bytes it could.
type Memory<'a> = &'a dyn Fn(u64, &mut [u8]) -> Option<usize>;

/// The memory that some dicts were read from: for each part its address, its number of words and a hash.
/// Comparing that is much cheaper than reading the dicts again.
#[derive(Default)]
pub(super) struct Footprint(Vec<(u64, u64, u64)>);

/// In 3.12 an odd address stands for an instance's values that have no dict yet.
fn is_dict(address: u64) -> bool {
    address != 0 && address.is_multiple_of(2)
}

/// The objects of one process.
pub struct Objects<'a> {
    python: &'a Interpreter,
    memory: Memory<'a>,
    footprint: RefCell<Option<Footprint>>,
}

impl<'a> Objects<'a> {
    /// `memory` copies from an address of the process, and gives how many bytes it could.
    pub fn new(python: &'a Interpreter, memory: Memory<'a>) -> Self {
        Self {
            python,
            memory,
            footprint: RefCell::default(),
        }
    }

    /// What `read` gives, and the footprint of the dicts that it looked into.
    pub(super) fn with_footprint<T>(&self, read: impl FnOnce() -> T) -> (T, Footprint) {
        self.footprint.replace(Some(Footprint::default()));
        (read(), self.footprint.take().unwrap_or_default())
    }

    /// Whether that memory is as it was.
    pub(super) fn still_has(&self, footprint: &Footprint) -> bool {
        let is_same = |&(address, count, hash): &(u64, u64, u64)| {
            self.words(address, count)
                .is_some_and(|words| FixedState::default().hash_one(words) == hash)
        };
        !footprint.0.is_empty() && footprint.0.iter().all(is_same)
    }

    /// Reads words, and adds them to the footprint.
    fn noted_words(&self, address: u64, count: u64) -> Option<Vec<u64>> {
        let words = self.words(address, count)?;
        if let Some(Footprint(parts)) = &mut *self.footprint.borrow_mut() {
            parts.push((address, count, FixedState::default().hash_one(&words)));
        }
        Some(words)
    }

    fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        (len == 0 || (self.memory)(address, &mut bytes)? == len).then_some(bytes)
    }

    fn words(&self, address: u64, count: u64) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, 8 * count as usize)?;
        let (words, _) = bytes.as_chunks();
        Some(words.iter().copied().map(u64::from_le_bytes).collect())
    }

    fn word(&self, object: u64, offset: impl Into<u64>) -> Option<u64> {
        self.words(object.wrapping_add(offset.into()), 1)?.pop()
    }

    fn header(&self) -> u64 {
        self.python.layout.header()
    }

    pub(super) fn class_of(&self, object: u64) -> Option<u64> {
        self.word(object, self.python.layout.object_type)
    }

    /// Whether an instance of the module's class is at its address. A freed one keeps its class, but no references.
    fn is_instance(&self, module: &Module) -> bool {
        match self.words(module.address, self.header() / 8).as_deref() {
            Some(&[references, class]) => class == module.class && references != 0,
            // A free-threaded build counts its own thread's references and the others' apart.
            Some(&[_, local, shared, class]) => {
                class == module.class && (local >> 32 != 0 || shared >> 2 != 0)
            }
            _ => false,
        }
    }

    /// Whether that instance is the module itself, as far as its dict tells. It may have had none yet.
    pub(super) fn is_alive(&self, module: &Module) -> bool {
        self.is_instance(module)
            && (!is_dict(module.dict) || self.dict_now(module) == Some(module.dict))
    }

    /// Whether that instance is another one. One that has no dict is being collected, or made.
    pub(super) fn is_taken(&self, module: &Module) -> bool {
        let is_other = |dict| is_dict(module.dict) && ![0, module.dict].contains(&dict);
        self.dict_now(module).is_some_and(is_other) && self.is_instance(module)
    }

    fn dict_now(&self, module: &Module) -> Option<u64> {
        self.word(self.dict_pointer(module.address, module.class)?, 0u64)
    }

    fn dict_pointer(&self, object: u64, class: u64) -> Option<u64> {
        (self.python.layout).dict_pointer(object, class, |at| self.word(at, 0u64))
    }

    fn has_flag(&self, class: u64, flag: u64) -> Option<bool> {
        Some(self.word(class, self.header() + TYPE_FLAGS)? & flag != 0)
    }

    /// The name of a class that Python code defined.
    pub(super) fn class_name(&self, class: u64) -> Option<String> {
        let is_class = self.has_flag(self.class_of(class)?, TYPE_SUBCLASS)?;
        (is_class && self.has_flag(class, HEAP_TYPE)?).then_some(())?;
        let mut name = [0; MAX_NAME_BYTES];
        let len = (self.memory)(self.word(class, self.header() + TYPE_NAME)?, &mut name)?;
        let name = name[..len].split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(name).into())
    }

    pub(super) fn name(&self, object: u64) -> Option<String> {
        self.string(object, MAX_NAME_BYTES)
    }

    /// The start of a `str`.
    pub(super) fn string(&self, object: u64, max_bytes: usize) -> Option<String> {
        let layout = &self.python.layout;
        self.has_flag(self.class_of(object)?, STRING_SUBCLASS)?
            .then_some(())?;
        let state = self.word(object, layout.string_state)? >> layout.string_state_shift;
        let data = match state & string_state::ASCII {
            _ if state & string_state::COMPACT == 0 => return None,
            0 => layout.string_compact_data,
            _ => layout.string_ascii_data,
        };
        let width = string_state::width(state);
        let len = self.word(object, layout.string_length)?;
        let len = len.saturating_mul(width).min(max_bytes as u64) as usize;
        let bytes = self.bytes(object.wrapping_add(data.into()), len)?;
        Some(decode_string(width as u8, &bytes))
    }

    /// The value of an `int` below 2^30.
    pub(super) fn small_integer(&self, object: u64) -> Option<u32> {
        Some(self.word(object, self.header() + 4)?.checked_shr(32)? as u32)
    }

    pub(super) fn list(&self, list: u64) -> Option<Vec<u64>> {
        self.has_flag(self.class_of(list)?, LIST_SUBCLASS)?
            .then_some(())?;
        let len = self
            .word(list, self.header())
            .filter(|&len| len <= MAX_LIST_ITEMS)?;
        self.words(self.word(list, self.header() + 8)?, len)
    }

    /// The items of a tuple of two.
    pub(super) fn pair(&self, tuple: u64) -> Option<[u64; 2]> {
        // From 3.14 a tuple keeps its hash.
        let items = if self.python.version.minor >= 14 {
            16
        } else {
            8
        };
        self.words(tuple.wrapping_add(self.header() + items), 2)?
            .try_into()
            .ok()
    }

    /// The key and the value of an instance's attribute.
    pub(super) fn attribute(&self, object: u64, name: &str) -> Option<(u64, u64)> {
        self.item(self.attributes(object)?, name)
    }

    fn item(&self, dict: u64, name: &str) -> Option<(u64, u64)> {
        let mut items = self.items(dict)?.into_iter();
        items.find(|&(key, _)| self.name(key).as_deref() == Some(name))
    }

    /// A global variable of the file that defines one of an object's methods.
    pub(super) fn global_of(&self, object: u64, method: &str, name: &str) -> Option<u64> {
        let methods = self.word(self.class_of(object)?, self.header() + TYPE_DICT)?;
        let globals = self.word(
            self.item(methods, method)?.1,
            self.header() + FUNCTION_GLOBALS,
        )?;
        Some(self.item(globals, name)?.1)
    }

    /// An instance's `__dict__`, once the program has asked for that.
    pub(super) fn attributes(&self, object: u64) -> Option<u64> {
        let pointer = self.dict_pointer(object, self.class_of(object)?)?;
        self.noted_words(pointer, 1)?
            .pop()
            .filter(|&dict| is_dict(dict))
    }

    /// The keys and values of a dict, in their order.
    pub(super) fn items(&self, dict: u64) -> Option<Vec<(u64, u64)>> {
        self.has_flag(self.class_of(dict)?, DICT_SUBCLASS)?
            .then_some(())?;
        let parts = self.noted_words(dict.wrapping_add(self.header() + DICT_KEYS), 2)?;
        let (table, values) = (parts[0], parts[1]);
        let head = self.words(table, 5)?;
        // The entries follow the head and an array of indices. Each ends in its key and its value.
        let (start, count, words) = if self.python.version.minor == 10 {
            let slots = head[1].min(1 << 15);
            (
                40 + if slots > 0xff { 2 * slots } else { slots },
                head[4],
                3,
            )
        } else {
            let [_, log2_index_bytes, kind, ..] = head[1].to_le_bytes();
            let has_hashes = kind == 0;
            (
                32 + (1 << log2_index_bytes.min(16)),
                head[3],
                2 + u64::from(has_hashes),
            )
        };
        (count <= MAX_ENTRIES).then_some(())?;
        // With the next entry, so that the footprint changes when one is added. A full table moves then.
        let has_room = head[if self.python.version.minor == 10 {
            3
        } else {
            2
        }] > 0;
        let entries = self.noted_words(
            table.wrapping_add(start),
            (count + u64::from(has_room)) * words,
        )?;
        let entries = entries.chunks_exact(words as usize).take(count as usize);
        let mut items = Vec::from_iter(entries.map(|it| (it[it.len() - 2], it[it.len() - 1])));
        // Instances of a class share their keys, and keep their values apart.
        if values != 0 {
            let start = if self.python.version.minor >= 13 {
                8
            } else {
                0
            };
            let values = self.noted_words(values.wrapping_add(start), count)?;
            (items.iter_mut().zip(values)).for_each(|(item, value)| item.1 = value);
        }
        items.retain(|&(key, value)| key != 0 && value != 0);
        Some(items)
    }
}
