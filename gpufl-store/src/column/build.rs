//! Collects one column's values, with no allocation for a value that was seen before.

use std::mem::take;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float64Array, Int32Array, Int32DictionaryArray};
use arrow_array::{Int64Array, StringArray, TimestampNanosecondArray, UInt32Array, UInt64Array};
use arrow_buffer::{ArrowNativeType, BooleanBufferBuilder, Buffer, NullBuffer, ScalarBuffer};
use foldhash::HashMap;

use super::kind::{Kind, UTC};
use super::nested;
use crate::{Frame, Labels};

const GUESSES: usize = 256;

/// A column that is being built. Its kind decides which of the vectors it uses.
pub struct Column {
    kind: Kind,
    /// The rows that are null, so that the others cost nothing.
    nulls: Vec<u32>,
    wide: Vec<i64>,
    /// Small numbers, booleans, or keys into `texts`.
    narrow: Vec<u32>,
    texts: Vec<Arc<str>>,
    keys: HashMap<Arc<str>, u32>,
    /// Maps the hash of a string's address to the key that it probably has. Checking that guess is
    /// quicker than hashing the string.
    guesses: Vec<u32>,
    frames: Vec<Vec<Frame>>,
    labels: Vec<Labels>,
    text_bytes: usize,
}

impl Column {
    pub(crate) fn new(kind: Kind) -> Self {
        Self {
            kind,
            nulls: Vec::new(),
            wide: Vec::new(),
            narrow: Vec::new(),
            texts: Vec::new(),
            keys: HashMap::default(),
            guesses: vec![0; if kind == Kind::Text { GUESSES } else { 0 }],
            frames: Vec::new(),
            labels: Vec::new(),
            text_bytes: 0,
        }
    }

    /// The size of its strings, which the number of rows does not bound.
    pub(crate) fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    /// Its length, unless it is nested.
    #[inline]
    fn numbers(&self) -> usize {
        self.wide.len() + self.narrow.len()
    }

    #[inline]
    pub(super) fn push_null(&mut self) {
        self.nulls.push(self.numbers() as u32);
        match self.kind {
            Kind::UInt32 | Kind::Boolean | Kind::Text => self.narrow.push(0),
            Kind::Timestamp | Kind::Int64 | Kind::UInt64 | Kind::Float64 => self.wide.push(0),
            Kind::Frames | Kind::Labels => unreachable!("no table has a nullable nested column"),
        }
    }

    #[inline]
    pub(super) fn push_i64(&mut self, value: i64) {
        self.wide.push(value);
    }

    #[inline]
    pub(super) fn push_u32(&mut self, value: u32) {
        self.narrow.push(value);
    }

    #[inline]
    pub(super) fn push_text(&mut self, text: &str) {
        let hash = (text.as_ptr().addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = (hash >> (u64::BITS - GUESSES.ilog2())) as usize;
        let guessed = self.texts.get(self.guesses[slot] as usize);
        if guessed.is_none_or(|guessed| **guessed != *text) {
            self.guesses[slot] = self.key_of(text);
        }
        self.narrow.push(self.guesses[slot]);
    }

    fn key_of(&mut self, text: &str) -> u32 {
        if let Some(&key) = self.keys.get(text) {
            return key;
        }
        let (key, text) = (self.texts.len() as u32, Arc::<str>::from(text));
        self.text_bytes += text.len();
        self.texts.push(text.clone());
        self.keys.insert(text, key);
        key
    }

    /// Gives an empty column `rows` copies of `text`.
    pub(crate) fn fill(&mut self, text: &str, rows: usize) {
        self.push_text(text);
        self.narrow.resize(rows, 0);
    }

    pub(super) fn push_frames(&mut self, frames: &[Frame]) {
        let len = |text: &Option<Arc<str>>| text.as_deref().map_or(0, str::len);
        let size = |frame: &Frame| {
            size_of::<Frame>() + frame.function.len() + len(&frame.file) + len(&frame.module)
        };
        self.text_bytes += frames.iter().map(size).sum::<usize>();
        self.frames.push(frames.to_vec());
    }

    pub(super) fn push_labels(&mut self, labels: &Labels) {
        self.text_bytes += labels
            .iter()
            .map(|(key, value)| key.len() + value.len())
            .sum::<usize>();
        self.labels.push(labels.clone());
    }

    fn take_nulls(&mut self) -> Option<NullBuffer> {
        if self.nulls.is_empty() {
            return None;
        }
        let mut valid = BooleanBufferBuilder::new(self.numbers());
        valid.append_n(self.numbers(), true);
        (self.nulls.drain(..)).for_each(|row| valid.set_bit(row as usize, false));
        Some(valid.finish().into())
    }

    /// Takes the values, and leaves the column empty.
    pub(crate) fn finish(&mut self) -> ArrayRef {
        let nulls = self.take_nulls();
        self.text_bytes = 0;
        match self.kind {
            Kind::Timestamp => Arc::new(
                TimestampNanosecondArray::new(drain(&mut self.wide), nulls).with_timezone(UTC),
            ),
            Kind::Int64 => Arc::new(Int64Array::new(drain(&mut self.wide), nulls)),
            Kind::UInt64 => Arc::new(UInt64Array::new(drain(&mut self.wide), nulls)),
            Kind::Float64 => Arc::new(Float64Array::new(drain(&mut self.wide), nulls)),
            Kind::UInt32 => Arc::new(UInt32Array::new(drain(&mut self.narrow), nulls)),
            Kind::Boolean => {
                let values = self.narrow.drain(..).map(|value| value != 0).collect();
                Arc::new(BooleanArray::new(values, nulls))
            }
            Kind::Text => {
                self.keys.clear();
                let keys = Int32Array::new(drain(&mut self.narrow), nulls);
                let texts = StringArray::from_iter_values(self.texts.drain(..));
                Arc::new(Int32DictionaryArray::new(keys, Arc::new(texts)))
            }
            Kind::Frames => nested::frames_array(&take(&mut self.frames)),
            Kind::Labels => nested::labels_array(&take(&mut self.labels)),
        }
    }
}

/// Takes `values` as a buffer of another type of the same size, and leaves an empty vector with
/// room for as many.
fn drain<From: ArrowNativeType, To: ArrowNativeType>(values: &mut Vec<From>) -> ScalarBuffer<To> {
    let next = Vec::with_capacity(values.len());
    Buffer::from_vec(std::mem::replace(values, next)).into()
}
