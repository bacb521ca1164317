//! Gives each string a number, so that rows are grouped without hashing text.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

/// Programs put step numbers into range names, so there is no end to them.
const MOST_RANGES: usize = 200_000;
const OTHER_RANGES: &str = "[other ranges]";

/// A string in [`Names`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(NonZeroU32);

impl Name {
    /// A small number that no other name has.
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// The strings met so far, shared by the threads that read.
#[derive(Default)]
pub struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_text: HashMap<Arc<str>, Name>,
    texts: Vec<Arc<str>>,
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
        let has_room = table.texts.len() < MOST_RANGES || table.by_text.contains_key(text);
        drop(table);
        self.intern(if has_room { text } else { OTHER_RANGES })
    }

    pub fn text(&self, name: Name) -> Arc<str> {
        self.table().texts[name.index()].clone()
    }
}
