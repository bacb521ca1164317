//! Gives frames their names.

mod debug_file;
mod dwarf;
mod index;
mod location;

use std::sync::Arc;

use object::elf::{SHT_DYNSYM, SHT_SYMTAB};

use self::dwarf::DebugInfo;
use self::index::{MAX_INDEX_BYTES, SymbolIndex};
pub use self::location::Location;
use crate::cache::Cache;
use crate::demangle::function_name;
use crate::elf::SymbolTable;
use crate::open::RootId;
use crate::{FileId, Frame, Module, ObjectFile};

const LOCATION_CACHE_BYTES: usize = 8 << 20;
const MAX_DEBUG_FILES: usize = 256;
/// The weight of an open debug file in its cache, which bounds descriptors and not memory.
const DEBUG_FILE_WEIGHT: usize = 4096;
/// The name of code that belongs to no file. Its address would differ in every run.
const ANONYMOUS: &str = "[anonymous]";

/// A file as seen from a root. One container's debug files must not name another's frames.
type FileInRoot = (FileId, Option<RootId>);

/// Names frames from symbol tables, DWARF and debug files. It caches by file, so one symbolizer
/// should serve all processes.
pub struct Symbolizer {
    locations: Cache<(FileInRoot, u64, bool), Arc<[Location]>>,
    debug_files: Cache<FileInRoot, Option<Arc<ObjectFile>>>,
    indexes: Cache<FileId, Arc<SymbolIndex>>,
    debug_info: DebugInfo,
}

impl Default for Symbolizer {
    fn default() -> Self {
        Self::new()
    }
}

impl Symbolizer {
    /// A symbolizer with empty caches.
    pub fn new() -> Self {
        Self {
            locations: Cache::new(LOCATION_CACHE_BYTES),
            debug_files: Cache::new(MAX_DEBUG_FILES * DEBUG_FILE_WEIGHT),
            indexes: Cache::new(2 * MAX_INDEX_BYTES),
            debug_info: DebugInfo::new(),
        }
    }

    /// The functions at `frame`: those inlined there, innermost first, and then the one that has
    /// the frame. There is always that last one.
    pub fn symbolize(&mut self, frame: &Frame) -> Arc<[Location]> {
        let module = frame.module.as_deref();
        let Some((module, file)) = module.and_then(|module| Some((module, module.file()?))) else {
            return Arc::new([Location {
                function: unknown(frame),
                ..Location::default()
            }]);
        };
        let file_key = (file.cache_key(), module.root().map(|root| root.id()));
        let key = (file_key, frame.offset, frame.is_return);
        if let Some(locations) = self.locations.get(&key) {
            return locations;
        }
        let address = file.address_of(frame.offset.wrapping_sub(frame.is_return.into()));
        let mut locations = match address {
            Some(address) => self.look_up(module, file, file_key, address),
            None => vec![Location::default()],
        };
        locations.retain(|location| !(location.inlined && location.function.is_empty()));
        if let Some(outer) = locations
            .last_mut()
            .filter(|outer| outer.function.is_empty())
        {
            outer.function = unknown(frame);
        }
        let bytes = locations.iter().map(|location| {
            size_of_val(location)
                + location.function.capacity()
                + location.file.as_ref().map_or(0, String::capacity)
        });
        let bytes = bytes.sum();
        let locations = Arc::<[Location]>::from(locations);
        self.locations.insert(key, locations.clone(), bytes);
        locations
    }

    fn look_up(
        &mut self,
        module: &Module,
        file: &ObjectFile,
        file_key: FileInRoot,
        address: u64,
    ) -> Vec<Location> {
        let debug = self.debug_files.get_or_insert_with(file_key, || {
            let is_stripped = file.section(".debug_info").is_none();
            let debug = is_stripped
                .then(|| debug_file::find(module, file))
                .flatten();
            let weight = if debug.is_some() {
                DEBUG_FILE_WEIGHT
            } else {
                0
            };
            (debug, weight)
        });
        let debug = debug.as_deref().unwrap_or(file);
        let locations = self.debug_info.locations(debug, address);
        let mut locations = locations.unwrap_or_else(|| vec![Location::default()]);
        // Prefer the symbol table's name to DWARF's: it is the same with and without debug files,
        // and is qualified even for a static function.
        let symbol = self
            .symbol(debug, address)
            .or_else(|| self.symbol(file, address));
        if let (Some(outer), Some(symbol)) = (locations.last_mut(), symbol) {
            outer.function = function_name(&symbol);
        }
        locations
    }

    fn symbol(&mut self, file: &ObjectFile, address: u64) -> Option<String> {
        let table =
            SymbolTable::new(file, SHT_SYMTAB).or_else(|| SymbolTable::new(file, SHT_DYNSYM))?;
        let index = self.indexes.get_or_insert_with(file.cache_key(), || {
            let index = SymbolIndex::build(&table);
            let bytes = index.heap_bytes();
            (Arc::new(index), bytes)
        });
        index.name_at(&table, address)
    }
}

fn unknown(frame: &Frame) -> String {
    match &frame.module {
        Some(module) => format!("{}+{:#x}", module.name(), frame.offset),
        None => ANONYMOUS.to_owned(),
    }
}
