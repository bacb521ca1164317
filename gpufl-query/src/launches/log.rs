//! Takes the calls of every process from the sweep, within one budget of memory.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpufl_store::{ProcessId, Stack};

use super::line::{Kind, Line};
use super::long_gaps::GapLog;
use super::model::{Calls, Launch, Sequence, Site};
use super::thin::thin;
use crate::Error;
use crate::math::intervals::{Span, UnionLength};
use crate::source::{Origin, Source};

/// The most launches of all processes together. Each takes 40 bytes.
const MAX_LAUNCHES: usize = 1 << 20;

struct Process {
    id: ProcessId,
    sequence: Sequence,
    busy: UnionLength,
    /// The latest launch that is not a wait.
    last_work: Option<usize>,
}

pub struct Log<'a> {
    source: &'a Source,
    processes: Vec<Process>,
    process_index: HashMap<ProcessId, Option<usize>>,
    /// By the sweep's site: the process, and its own number for the site.
    places: Vec<Option<(usize, u32)>>,
    calls: Calls,
    room: usize,
    error: Option<Error>,
}

impl<'a> Log<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self {
            source,
            processes: Vec::new(),
            process_index: HashMap::default(),
            places: Vec::new(),
            calls: Calls::default(),
            room: MAX_LAUNCHES,
            error: None,
        }
    }

    /// How many of the sweep's sites it has been told of.
    pub fn sites(&self) -> usize {
        self.places.len()
    }

    /// Takes the sweep's next site, which has no `kind` if it is not a call. Filters by kernel, range
    /// or GPU do not apply, since they do not change where the steps are.
    pub fn add_site(&mut self, origin: Origin, kind: Option<Kind>, is_weighted: bool) {
        let id = origin.process;
        let process = *self.process_index.entry(id).or_insert_with(|| {
            self.source.selects_process(id).then(|| {
                self.processes.push(Process {
                    id,
                    sequence: Sequence::default(),
                    busy: UnionLength::default(),
                    last_work: None,
                });
                self.processes.len() - 1
            })
        });
        self.places.push(process.zip(kind).map(|(process, kind)| {
            let sequence = &mut self.processes[process].sequence;
            let site = sequence.sites.len() as u32;
            sequence.is_weighted |= is_weighted;
            sequence.sites.push(Site {
                origin,
                kind,
                same_as: site,
                line: 0,
                module: None,
                muted_below_ns: 0,
            });
            (process, site)
        }));
    }

    /// Takes an operation or a wait. They come in order of start.
    #[inline]
    pub fn add(&mut self, site: u32, tid: u32, launched: i64, span: Span) {
        let Some((process, site)) = self.places[site as usize] else {
            return;
        };
        let Process {
            sequence,
            busy,
            last_work,
            ..
        } = &mut self.processes[process];
        if sequence.has_overflowed || !self.source.time_range.contains(span.start) {
            return;
        }
        let Site {
            kind,
            muted_below_ns,
            ..
        } = sequence.sites[site as usize];
        let is_work = kind != Kind::Wait;
        let launch = Launch {
            site,
            tid,
            operations: is_work.into(),
            launched,
            end: if is_work { span.end } else { i64::MIN },
            busy_ns: if is_work { busy.add(span).ns() } else { 0 },
        };
        if let Some(last) = last_work.map(|at| &mut sequence.launches[at])
            && (launch.busy_ns < muted_below_ns && !last.is_long()
                || is_work && (last.launched, last.tid) == (launched, tid))
        {
            return last.absorb(&launch);
        }
        if is_work {
            *last_work = Some(sequence.launches.len());
        }
        sequence.launches.push(launch);
        self.room -= 1;
        if self.room == 0 {
            self.make_room();
        }
    }

    fn resolve(&mut self) {
        let sites = self
            .processes
            .iter()
            .flat_map(|it| it.sequence.unresolved());
        let calls = sites.map(|site| (site.origin.stack, site.origin.operation, site.kind));
        let new = HashSet::from_iter(calls.filter(|call| !self.calls.contains_key(call)));
        let wanted = HashSet::from_iter(new.iter().filter_map(|call| call.0));
        let mut stacks = HashMap::default();
        if !wanted.is_empty() {
            match self.source.stacks(Some(&wanted)) {
                Ok(found) => stacks = found,
                Err(error) => self.error = Some(error),
            }
        }
        let mut lines = HashMap::default();
        for call @ (stack, operation, kind) in new {
            let frames = stack
                .and_then(|id| stacks.get(&id))
                .map_or(&[][..], Stack::frames);
            let operation = operation.map(|name| self.source.text(name));
            let (line, found) = Line::of(frames, &operation.unwrap_or_default(), kind);
            let line = lines.entry(line.key).or_insert_with(|| Arc::new(line));
            self.calls.insert(call, (line.clone(), found));
        }
        for process in &mut self.processes {
            process.sequence.resolve(&self.calls);
        }
    }

    /// Thins every sequence. If that frees too little, the longest are given up.
    #[cold]
    fn make_room(&mut self) {
        self.resolve();
        for process in &mut self.processes {
            thin(&mut process.sequence);
            let launches = &mut process.sequence.launches;
            launches.shrink_to_fit();
            process.last_work = launches.iter().rposition(|launch| launch.operations > 0);
        }
        let length = |process: &Process| process.sequence.launches.len();
        self.room = MAX_LAUNCHES - self.processes.iter().map(length).sum::<usize>();
        while self.room < MAX_LAUNCHES / 8
            && let Some(longest) = self.processes.iter_mut().max_by_key(|it| length(it))
        {
            self.room += length(longest);
            (longest.sequence.launches, longest.last_work) = (Vec::new(), None);
            longest.sequence.has_overflowed = true;
        }
    }

    /// The sequence of each selected process that used a GPU.
    pub fn finish(mut self, gaps: GapLog) -> Result<Vec<(ProcessId, Sequence)>, Error> {
        self.resolve();
        for part in gaps.into_parts() {
            if let Some(Some(process)) = self.process_index.get(&part.process) {
                self.processes[*process].sequence.idle.push(part);
            }
        }
        self.processes.retain(|process| process.busy.ns > 0);
        self.processes.sort_by_key(|process| process.id);
        let sequences = self.processes.into_iter().map(|mut process| {
            process.sequence.idle.sort_by_key(|part| part.gap.end);
            (process.id, process.sequence)
        });
        self.error.map_or(Ok(sequences.collect()), Err)
    }
}
