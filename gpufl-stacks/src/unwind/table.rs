//! Finds the rule for one address in a file's `.eh_frame`, reading only the pages on the way.

use std::sync::Arc;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, FrameDescriptionEntry,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};

use super::expression::Program;
use super::rule::{Cfa, Rule, Saved, Step, StepKind};
use crate::arch::{ENTRY_CODE_BYTES, REGISTER_COUNT, SIGNAL_RETURN, VENDOR};
use crate::cache::Cache;
use crate::elf::{BoundedSection, Reader};
use crate::{FileId, ObjectFile, Section};

const ADDRESS_BYTES: u8 = 8;
/// How much may be read to find one rule.
const LOOKUP_READ_LIMIT: u64 = 256 << 10;
/// How much may be read to index a file that has no `.eh_frame_hdr`.
const INDEX_READ_LIMIT: u64 = 256 << 20;
const MAX_INDEX_ENTRIES: usize = 256 << 10;
const INDEX_CACHE_BYTES: usize = 8 << 20;

/// Each function's address with its entry's offset, sorted.
type Index = Arc<[(u64, usize)]>;

pub(super) struct Tables {
    context: Box<UnwindContext<usize>>,
    indexes: Cache<FileId, Index>,
}

impl Tables {
    pub fn new() -> Self {
        Self {
            context: Box::default(),
            indexes: Cache::new(INDEX_CACHE_BYTES),
        }
    }

    /// The rule for the code at `offset`, if the file has one.
    pub fn rule(&mut self, file: &ObjectFile, offset: u64) -> Option<Rule> {
        let address = file.address_of(offset)?;
        let described = self.described_rule(file, address);
        described.or_else(|| signal_rule(file, offset)).or_else(|| {
            // The `_start` of musl, and of glibc's loader, has no table.
            let entry = file.entry_point();
            (entry != 0 && address.wrapping_sub(entry) < ENTRY_CODE_BYTES).then_some(Rule::Root)
        })
    }

    fn described_rule(&mut self, file: &ObjectFile, address: u64) -> Option<Rule> {
        let (section, entry) = match file.eh_frame_hdr() {
            Some(header) => search_header(file, header, address)?,
            None => self.search_index(file, address)?,
        };
        let bounded = BoundedSection::new(file.source(), section, LOOKUP_READ_LIMIT);
        let mut eh_frame = EhFrame::from(bounded.reader());
        eh_frame.set_vendor(VENDOR);
        let bases = BaseAddresses::default().set_eh_frame(section.address);
        let entry = eh_frame
            .fde_from_offset(&bases, EhFrameOffset(entry), EhFrame::cie_from_offset)
            .ok()
            .filter(|entry| entry.contains(address))?;
        let rule = translate(&mut self.context, &eh_frame, &bases, &entry, address);
        Some(rule.unwrap_or(Rule::Unsupported))
    }

    /// Statically linked programs often have no `.eh_frame_hdr`.
    fn search_index(&mut self, file: &ObjectFile, address: u64) -> Option<(Section, usize)> {
        let section = file.section(".eh_frame")?;
        let index = self.indexes.get_or_insert_with(file.cache_key(), || {
            let index = build_index(file, section);
            let bytes = size_of_val(&*index);
            (index, bytes)
        });
        let after = index.partition_point(|&(start, _)| start <= address);
        Some((section, index[..after].last()?.1))
    }
}

/// The rule for the code that a signal handler returns to, if that is at `offset` or just after it.
fn signal_rule(file: &ObjectFile, offset: u64) -> Option<Rule> {
    let (frame, mut code) = (SIGNAL_RETURN?, [0; 8]);
    file.read_at(offset.next_multiple_of(4), &mut code).ok()?;
    (code == frame.code).then(|| Rule::out_of_signal(&frame))
}

fn translate<'a>(
    context: &mut UnwindContext<usize>,
    eh_frame: &EhFrame<Reader<'a>>,
    bases: &BaseAddresses,
    entry: &FrameDescriptionEntry<Reader<'a>>,
    address: u64,
) -> Option<Rule> {
    let row = entry
        .unwind_info_for_address(eh_frame, bases, context, address)
        .ok()?;
    let return_address = entry.cie().return_address_register();
    if matches!(row.register(return_address), Some(RegisterRule::Undefined)) {
        return Some(Rule::Root);
    }
    let compile = |expression: &UnwindExpression<usize>| {
        Program::compile(expression.get(eh_frame).ok()?, entry.cie().encoding())
    };
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => Cfa::Register(*register, *offset),
        CfaRule::Expression(expression) => Cfa::Computed(compile(expression)?),
    };
    let tracked = row
        .registers()
        .filter(|(register, _)| usize::from(register.0) < REGISTER_COUNT);
    let saved = tracked.map(|(register, rule)| {
        let saved = match rule {
            RegisterRule::SameValue => Some(Saved::InRegister(*register)),
            RegisterRule::Offset(offset) => Some(Saved::AtCfa(*offset)),
            RegisterRule::ValOffset(offset) => Some(Saved::IsCfa(*offset)),
            RegisterRule::Register(other) => Some(Saved::InRegister(*other)),
            RegisterRule::Expression(expression) => compile(expression).map(Saved::AtComputed),
            RegisterRule::ValExpression(expression) => compile(expression).map(Saved::IsComputed),
            _ => None,
        };
        (*register, saved.unwrap_or(Saved::Nowhere))
    });
    Some(Rule::Step(Step {
        cfa,
        saved: saved.collect(),
        return_address,
        kind: if entry.is_signal_trampoline() {
            StepKind::Signal
        } else {
            StepKind::Call
        },
    }))
}

/// The `.eh_frame` section, and the offset in it of the last entry that starts by `address`.
fn search_header(file: &ObjectFile, header: Section, address: u64) -> Option<(Section, usize)> {
    let bounded = BoundedSection::new(file.source(), header, LOOKUP_READ_LIMIT);
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.address);
    let header = EhFrameHdr::from(bounded.reader())
        .parse(&bases, ADDRESS_BYTES)
        .ok()?;
    let table = header.table()?;
    // gimli multiplies the entry count without a check.
    if table.iter(&bases).size_hint().0 > u32::MAX as usize {
        return None;
    }
    let entry = table
        .pointer_to_offset(table.lookup(address, &bases).ok()?)
        .ok()?;
    Some((
        file.segment_from(header.eh_frame_ptr().direct().ok()?)?,
        entry.0,
    ))
}

fn build_index(file: &ObjectFile, section: Section) -> Index {
    let bounded = BoundedSection::new(file.source(), section, INDEX_READ_LIMIT);
    let eh_frame = EhFrame::from(bounded.reader());
    let bases = BaseAddresses::default().set_eh_frame(section.address);
    let mut entries = eh_frame.entries(&bases);
    let mut index = Vec::new();
    while index.len() < MAX_INDEX_ENTRIES
        && let Ok(Some(entry)) = entries.next()
    {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
        {
            index.push((entry.initial_address(), entry.offset()));
        }
    }
    index.sort_unstable();
    index.into()
}
