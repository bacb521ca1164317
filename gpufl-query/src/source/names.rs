//! Interns strings, so that rows are grouped without hashing text.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::{HashMap, HashSet};
use gpufl_store::{ProcessId, StackId};

use crate::short_names::ShortNames;

/// Programs put step numbers into range names, so their number has no bound.
const MAX_RANGES: usize = 200_000;
const OTHER_RANGES: &str = "[other ranges]";

/// An interned string. [`Source::text`](crate::Source::text) gives it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(NonZeroU32);

impl Name {
    /// A small number that no other name has.
    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Where an event came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The process, or zero for a row that has none.
    pub process: ProcessId,
    /// The call's stack.
    pub stack: Option<StackId>,
    /// The GPU's UUID.
    pub device: Option<Name>,
    /// The kernel, copy or memset.
    pub operation: Option<Name>,
    /// The path of the NVTX ranges that were open.
    pub range: Option<Name>,
}

impl Origin {
    /// The process as a whole.
    pub fn of_process(process: ProcessId) -> Self {
        Self {
            process,
            stack: None,
            device: None,
            operation: None,
            range: None,
        }
    }

    pub(crate) fn without_range(self) -> Self {
        Self {
            range: None,
            ..self
        }
    }
}

/// The strings met so far, shared by the threads that read.
#[derive(Default)]
pub struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_text: HashMap<Arc<str>, Name>,
    texts: Vec<Arc<str>>,
    operations: HashSet<Name>,
    /// Those of `operations`, until it grows.
    short_names: Option<Arc<ShortNames>>,
}

impl Names {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn intern(&self, text: &str) -> Name {
        let mut table = self.table();
        if let Some(name) = table.by_text.get(text) {
            return *name;
        }
        let name = Name(NonZeroU32::MIN.saturating_add(table.texts.len() as u32));
        let text: Arc<str> = text.into();
        table.texts.push(text.clone());
        table.by_text.insert(text, name);
        name
    }

    /// Like `intern`, but once there are very many, all new ranges share one name.
    pub fn intern_range(&self, text: &str) -> Name {
        let table = self.table();
        let has_room = table.texts.len() < MAX_RANGES || table.by_text.contains_key(text);
        drop(table);
        self.intern(if has_room { text } else { OTHER_RANGES })
    }

    /// Like `intern`, for a name that needs a short name of its own.
    pub fn intern_operation(&self, text: &str) -> Name {
        let name = self.intern(text);
        let mut table = self.table();
        if table.operations.insert(name) {
            table.short_names = None;
        }
        name
    }

    pub fn short_names(&self) -> Arc<ShortNames> {
        let table = &mut *self.table();
        let operations = table.operations.iter();
        let texts = operations.map(|name| table.texts[name.index()].clone());
        let make = || Arc::new(ShortNames::of(texts));
        table.short_names.get_or_insert_with(make).clone()
    }

    pub fn text(&self, name: Name) -> Arc<str> {
        self.table().texts[name.index()].clone()
    }
}
