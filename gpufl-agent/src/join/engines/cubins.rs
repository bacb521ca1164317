//! A process's line tables, put together from their pieces.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_abi::cubin::{MAX_BYTES, Sections};
use gpufl_abi::engine::CubinPart;
use gpufl_stacks::CubinLines;

use crate::join::catalog::{Catalog, KernelName};

/// A line of a kernel, or of a function that was inlined into it.
pub struct Line {
    pub function: Rc<KernelName>,
    pub file: Arc<str>,
    pub line: u32,
}

#[derive(Default)]
pub struct Cubins {
    /// By checksum.
    tables: HashMap<u64, CubinLines>,
    table_bytes: usize,
    /// The one whose pieces are arriving.
    partial: Option<(u64, Sections<Vec<u8>>)>,
}

fn total(sections: &Sections<Vec<u8>>) -> usize {
    sections.iter().map(Vec::len).sum()
}

impl Cubins {
    pub fn bytes(&self) -> usize {
        self.table_bytes
            + self
                .partial
                .as_ref()
                .map_or(0, |(_, sections)| total(sections))
    }

    /// Returns `None` for a malformed piece. A piece that follows a lost one is ignored.
    pub fn add(&mut self, part: &CubinPart, piece: &[u8]) -> Option<()> {
        let (offset, whole) = (part.offset as usize, part.total as usize);
        (offset + piece.len() <= whole && whole <= MAX_BYTES).then_some(())?;
        if offset == 0 {
            self.partial =
                (!self.tables.contains_key(&part.cubin)).then(|| (part.cubin, Sections::default()));
        }
        let follows =
            |(cubin, sections): &(u64, _)| *cubin == part.cubin && total(sections) == offset;
        let Some((cubin, mut sections)) = self.partial.take().filter(follows) else {
            return Some(());
        };
        sections
            .get_mut(part.section as usize)?
            .extend_from_slice(piece);
        if total(&sections) < whole {
            self.partial = Some((cubin, sections));
        } else {
            let table = CubinLines::parse(sections.each_ref().map(Vec::as_slice));
            self.table_bytes += 2 * size_of::<CubinLines>() + table.heap_bytes();
            self.tables.insert(cubin, table);
        }
        Some(())
    }

    /// The kernel's own line first, then those inlined there. Without a line table there is none.
    pub fn lines(
        &self,
        cubin: u64,
        kernel: &Rc<KernelName>,
        offset: u32,
        catalog: &mut Catalog,
    ) -> Vec<Line> {
        let found = self
            .tables
            .get(&cubin)
            .map(|table| table.lines(kernel.mangled.as_bytes(), offset.into()));
        Vec::from_iter(found.into_iter().flatten().map(|found| Line {
            function: found.inlined.map_or_else(
                || kernel.clone(),
                |name| catalog.kernel_name(name.as_bytes()),
            ),
            file: found.file,
            line: found.line,
        }))
    }
}
