//! Finds the symbol at an address, with eight bytes of memory per function.

use object::LittleEndian as LE;
use object::elf::{self, Sym64};

use crate::elf::SymbolTable;

pub(super) const MAX_INDEX_BYTES: usize = 12 << 20;
/// How many aliases and nested symbols are looked at.
const MAX_CANDIDATES: usize = 16;

/// The functions of one symbol table, by address. Their sizes and names stay in the file.
pub(super) struct SymbolIndex {
    /// Each function's address, and its index in the table. Addresses are cut to their low half:
    /// code spans less than 4 GiB, and the full address is checked on lookup.
    entries: Box<[(u32, u32)]>,
}

impl SymbolIndex {
    pub fn build(table: &SymbolTable<'_>) -> Self {
        let mut entries = Vec::new();
        table.scan(|index, symbol| {
            let is_code = matches!(
                symbol.st_type(),
                elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE
            );
            if is_code && symbol.st_size.get(LE) > 0 && size_of_val(&*entries) < MAX_INDEX_BYTES {
                entries.push((symbol.st_value.get(LE) as u32, index));
            }
        });
        entries.sort_unstable();
        Self {
            entries: entries.into(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.entries)
    }

    /// The name of the innermost symbol that holds `address`. Of aliases it takes the one that a
    /// programmer would call: `read`, not `__libc_read`.
    pub fn name_at(&self, table: &SymbolTable<'_>, address: u64) -> Option<String> {
        let after = self
            .entries
            .partition_point(|&(start, _)| start <= address as u32);
        let distance = |symbol: &Sym64<LE>| address.wrapping_sub(symbol.st_value.get(LE));
        let candidates = self.entries[..after].iter().rev().take(MAX_CANDIDATES);
        let named = candidates
            .filter_map(|&(_, index)| table.get(index))
            .filter(|symbol| distance(symbol) < symbol.st_size.get(LE))
            .filter_map(|symbol| Some((symbol, table.name(&symbol)?)));
        let best = named.min_by_key(|(symbol, name)| {
            let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
            (
                distance(symbol),
                symbol.st_bind() == elf::STB_LOCAL,
                underscores,
                name.len(),
            )
        });
        best.map(|(_, name)| name)
    }
}
