//! Reads columns by name, from a batch of any table.

use gpufl_store::column::{Cell, Nullable, Texts, Values};
use gpufl_store::{RecordBatch, Table, Timestamp};

use crate::math::intervals::Span;

/// The column `name`, if the batch has it.
pub fn column<'a, C: Cell<'a>>(batch: &'a RecordBatch, name: &str) -> Option<C::View> {
    batch.column_by_name(name).map(|array| C::view(Some(array)))
}

/// A text column, with a value cached for each of its distinct strings.
pub struct CachedColumn<'a, T> {
    texts: Option<Nullable<'a, Texts<'a>>>,
    /// Indexed by dictionary key. The last slot is for null.
    known: Vec<Option<T>>,
}

impl<'a, T: Copy> CachedColumn<'a, T> {
    pub fn new(batch: &'a RecordBatch, name: &str) -> Self {
        let texts = column::<Option<&str>>(batch, name);
        Self {
            texts,
            known: vec![None; texts.map_or(0, |texts| texts.key_count()) + 1],
        }
    }

    /// What `work` makes of the string in `row`. A column that the batch lacks is null.
    #[inline]
    pub fn get(&mut self, row: usize, work: impl FnOnce(Option<&'a str>) -> T) -> T {
        let key = self.texts.and_then(|texts| texts.key(row));
        let slot = key.unwrap_or(self.known.len() - 1);
        let texts = self.texts;
        *self.known[slot]
            .get_or_insert_with(|| work(texts.zip(key).map(|(all, key)| all.text(key))))
    }
}

/// The times of a batch's rows.
#[derive(Clone, Copy)]
pub struct Times<'a> {
    start: Values<'a, Timestamp>,
    duration: Option<Nullable<'a, Values<'a, u64>>>,
}

impl<'a> Times<'a> {
    pub fn new(table: Table, batch: &'a RecordBatch) -> Self {
        let start = table
            .time_column()
            .and_then(|name| batch.column_by_name(name));
        Self {
            start: Timestamp::view(start),
            duration: column::<Option<u64>>(batch, "duration_ns"),
        }
    }

    #[inline]
    pub fn start(&self, row: usize) -> i64 {
        self.start.get(row).0
    }

    #[inline]
    pub fn duration(&self, row: usize) -> Option<u64> {
        self.duration?.get(row)
    }

    #[inline]
    pub fn span(&self, row: usize) -> Span {
        Span::lasting(self.start(row), self.duration(row).unwrap_or(0))
    }
}
