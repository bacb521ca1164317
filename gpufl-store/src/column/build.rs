//! Collects one column's values, with no allocation for a value that was seen before.

use std::mem::take;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float64Array, Int32Array, Int32DictionaryArray};
use arrow_array::{Int64Array, StringArray, TimestampNanosecondArray, UInt32Array, UInt64Array};
use arrow_buffer::{ArrowNativeType, Buffer, NullBufferBuilder, ScalarBuffer};
use foldhash::HashMap;

use super::{Kind, UTC, nested};
use crate::{Frame, Labels};

/// A column that is being built. Its kind decides which of the vectors it uses.
pub struct Column {
    kind: Kind,
    nulls: NullBufferBuilder,
    wide: Vec<i64>,
    /// Small numbers, booleans, or keys into `texts`.
    narrow: Vec<u32>,
    texts: Vec<Arc<str>>,
    keys: HashMap<Arc<str>, u32>,
    last_key: u32,
    frames: Vec<Vec<Frame>>,
    labels: Vec<Labels>,
    text_bytes: usize,
}

impl Column {
    pub(crate) fn new(kind: Kind) -> Self {
        Self {
            kind,
            nulls: NullBufferBuilder::new(0),
            wide: Vec::new(),
            narrow: Vec::new(),
            texts: Vec::new(),
            keys: HashMap::default(),
            last_key: 0,
            frames: Vec::new(),
            labels: Vec::new(),
            text_bytes: 0,
        }
    }

    /// The size of its strings, which the number of rows does not bound.
    pub(crate) fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    #[inline]
    pub(super) fn mark(&mut self, valid: bool) {
        self.nulls.append(valid);
    }

    /// Fills the place of a null.
    #[inline]
    pub(super) fn push_placeholder(&mut self) {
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

    pub(super) fn push_text(&mut self, text: &str) {
        if self
            .texts
            .get(self.last_key as usize)
            .is_none_or(|last| **last != *text)
        {
            self.last_key = match self.keys.get(text) {
                Some(&key) => key,
                None => {
                    let (key, text) = (self.texts.len() as u32, Arc::<str>::from(text));
                    self.text_bytes += text.len();
                    self.texts.push(text.clone());
                    self.keys.insert(text, key);
                    key
                }
            };
        }
        self.narrow.push(self.last_key);
    }

    /// Gives an empty column `rows` copies of `text`.
    pub(crate) fn fill(&mut self, text: &str, rows: usize) {
        self.push_text(text);
        self.narrow.resize(rows, self.last_key);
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

    /// Takes the values, and leaves the column empty.
    pub(crate) fn finish(&mut self) -> ArrayRef {
        let nulls = self.nulls.finish();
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

/// Hands over the bits of `values` as another type of their size, and makes room for as many again.
fn drain<From: ArrowNativeType, To: ArrowNativeType>(values: &mut Vec<From>) -> ScalarBuffer<To> {
    let next = Vec::with_capacity(values.len());
    Buffer::from_vec(std::mem::replace(values, next)).into()
}
