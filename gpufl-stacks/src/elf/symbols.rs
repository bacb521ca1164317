//! Symbol tables, scanned in chunks and never loaded.

use memchr::memmem::Finder;
use object::LittleEndian as LE;
use object::elf::{self, SectionType, Sym64};

use super::{ObjectFile, Section};

const MAX_SYMBOLS: u64 = 8 << 20;
const MAX_STRING_TABLE_BYTES: u64 = 512 << 20;
const MAX_NAME_BYTES: u64 = 16 << 10;
/// The most places in a string table where a name that is looked for may occur.
const MAX_OCCURRENCES: usize = 1 << 16;
const MAX_MATCHES: usize = 1024;
const CHUNK_SYMBOLS: u64 = 4096;
const CHUNK_BYTES: u64 = 128 << 10;

/// A symbol that a file defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// The name, still mangled.
    pub name: String,
    /// The virtual address, before the load bias.
    pub address: u64,
    /// The offset in the file, which data in `.bss` lacks.
    pub offset: Option<u64>,
    /// The size in bytes.
    pub size: u64,
}

impl ObjectFile {
    /// The symbol called `name`, from `.dynsym` or else `.symtab`.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        self.search(&[name.as_bytes(), b"\0"].concat()).pop()
    }

    /// The symbols whose names start with `prefix`, from `.dynsym` or else `.symtab`. The `.cold`
    /// part of a function is left out, since it is not called.
    pub fn symbols_with_prefix(&self, prefix: &str) -> Vec<Symbol> {
        self.search(prefix.as_bytes())
    }

    /// The symbol called `name`, if the file exports it.
    pub fn dynamic_symbol(&self, name: &str) -> Option<Symbol> {
        let table = SymbolTable::new(self, elf::SHT_DYNSYM)?;
        table.search(&[name.as_bytes(), b"\0"].concat()).pop()
    }

    fn search(&self, prefix: &[u8]) -> Vec<Symbol> {
        [elf::SHT_DYNSYM, elf::SHT_SYMTAB]
            .into_iter()
            .filter_map(|kind| SymbolTable::new(self, kind))
            .map(|table| table.search(prefix))
            .find(|symbols| !symbols.is_empty())
            .unwrap_or_default()
    }
}

/// A `.symtab` or `.dynsym`, with its strings.
pub(crate) struct SymbolTable<'a> {
    file: &'a ObjectFile,
    symbols: Section,
    strings: Section,
}

impl<'a> SymbolTable<'a> {
    pub fn new(file: &'a ObjectFile, kind: SectionType) -> Option<Self> {
        let mut headers = file.section_headers();
        let header = headers.find(|header| header.sh_type.get(LE) == kind)?;
        Some(Self {
            file,
            symbols: file.place(&header)?,
            strings: file.place(&file.section_header(header.sh_link.get(LE))?)?,
        })
    }

    pub fn get(&self, index: u32) -> Option<Sym64<LE>> {
        let source = self.file.source();
        source.element(self.symbols.offset, index.into()).ok()
    }

    pub fn name(&self, symbol: &Sym64<LE>) -> Option<String> {
        let at = u64::from(symbol.st_name.get(LE));
        let limit = self.strings.size.checked_sub(at)?.min(MAX_NAME_BYTES);
        let name = self
            .file
            .source()
            .string(self.strings.offset + at, limit)
            .ok()?;
        (!name.is_empty()).then(|| String::from_utf8_lossy(&name).into_owned())
    }

    /// Visits each defined symbol with its index, as far as the file can be read.
    pub fn scan(&self, mut visit: impl FnMut(u32, &Sym64<LE>)) {
        let size = size_of::<Sym64<LE>>() as u64;
        let count = (self.symbols.size / size).min(MAX_SYMBOLS);
        let mut chunk = Vec::new();
        for first in (0..count).step_by(CHUNK_SYMBOLS as usize) {
            chunk.resize((CHUNK_SYMBOLS.min(count - first) * size) as usize, 0);
            let offset = self.symbols.offset + first * size;
            if self
                .file
                .source()
                .read_uncached(offset, &mut chunk)
                .is_err()
            {
                return;
            }
            let symbols: &[Sym64<LE>] = object::slice_from_all_bytes(&chunk).unwrap_or_default();
            for (index, symbol) in (first as u32..).zip(symbols) {
                if symbol.st_shndx.get(LE) != elf::SHN_UNDEF {
                    visit(index, symbol);
                }
            }
        }
    }

    /// Searches the strings first and the symbols second: two passes in file order, where reading
    /// each symbol's name would jump all over the string table.
    fn search(&self, prefix: &[u8]) -> Vec<Symbol> {
        let occurrences = self.occurrences(prefix);
        let mut matches = Vec::new();
        if !occurrences.is_empty() {
            self.scan(|_, symbol| {
                let name = symbol.st_name.get(LE);
                if matches.len() < MAX_MATCHES && occurrences.binary_search(&name).is_ok() {
                    matches.push(*symbol);
                }
            });
        }
        let describe = |symbol: &Sym64<LE>| {
            let address = symbol.st_value.get(LE);
            Some(Symbol {
                name: self.name(symbol).filter(|name| !name.contains(".cold"))?,
                address,
                offset: self.file.offset_of(address),
                size: symbol.st_size.get(LE),
            })
        };
        matches.iter().filter_map(describe).collect()
    }

    /// Where `text` occurs in the strings, in order. A name may be the tail of another.
    fn occurrences(&self, text: &[u8]) -> Vec<u32> {
        let finder = Finder::new(text);
        let size = self.strings.size.min(MAX_STRING_TABLE_BYTES);
        let mut found = Vec::new();
        let mut chunk = Vec::new();
        for start in (0..size).step_by(CHUNK_BYTES as usize) {
            let overlap = (text.len() as u64).saturating_sub(1);
            chunk.resize((CHUNK_BYTES + overlap).min(size - start) as usize, 0);
            let offset = self.strings.offset + start;
            if self
                .file
                .source()
                .read_uncached(offset, &mut chunk)
                .is_err()
            {
                break;
            }
            let room = MAX_OCCURRENCES - found.len();
            let hits = finder.find_iter(&chunk).take(room);
            found.extend(hits.map(|at| start as u32 + at as u32));
        }
        found
    }
}
