//! The steps, events and gaps that a timeline shows.
//!
//! A long recording has too many events to show. `choose` ranks the times that are worth keeping,
//! and `events` reads as many of them as fit. One more sweep then explains the gaps in those times,
//! so that they have the same causes as in the report.

mod choose;
mod events;
mod model;

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use gpufl_store::{ProcessId, ProfileType, Stack, StackId, Table};

use self::choose::Excerpt;
pub use self::model::{Event, EventKind, Gap, Loop, Process, Step, Trace};
use crate::analysis::Analysis;
use crate::frames::not_stored;
use crate::math::intervals::{Span, Spans};
use crate::math::sums::{ranked, sum_by};
use crate::scan::{Plan, scan};
use crate::source::{Origin, Source};
use crate::timeline::{GapPart, Recorder};
use crate::{Error, Sample};

/// The most that a trace may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of events. Each may also have a gap before it.
    pub events: usize,
    /// Of steps, in all loops together.
    pub steps: usize,
}

impl Trace {
    /// Reads the source of `analysis` again.
    pub fn read(analysis: &mut Analysis, limits: Limits) -> Result<Self, Error> {
        let span = analysis.scanned.span;
        let ids = process_ids(analysis);
        let places = HashMap::from_iter(ids.iter().copied().zip(0..));
        let alike = analysis.steps.alike(&analysis.source);
        let most = limits.steps / alike.len().max(1);
        let mut loops = Vec::from_iter(alike.iter().map(|it| choose::steps(it, &places, most)));

        let operations = analysis.totals().sum(ProfileType::GpuTime).events();
        let mut excerpts = choose::excerpts(&loops, &ids, span, operations, limits.events);
        let mut stored = events::read(&analysis.source, &mut excerpts, limits.events)?;
        stored.retain(|event| places.contains_key(&event.origin.process));
        stored.sort_by_key(|event| (event.span.start, std::cmp::Reverse(event.span.end)));
        let recorder = sweep(&mut analysis.source, &ids, &loops, &excerpts)?;
        for step in loops.iter_mut().flat_map(|it| &mut it.steps) {
            step.collective_ns = recorder.collective_ns(ids[step.process], step.span);
        }

        let source = &analysis.source;
        let origins =
            (stored.iter().map(|it| it.origin)).chain(recorder.parts.iter().map(|it| it.origin));
        let stack_ids = HashSet::from_iter(origins.filter_map(|origin| origin.stack));
        let mut sites = Sites {
            analysis,
            stacks: source.stacks(Some(&stack_ids))?,
            places: HashMap::default(),
            samples: Vec::new(),
        };
        let events = Vec::from_iter(stored.into_iter().map(|event| Event {
            process: places[&event.origin.process],
            span: event.span,
            tid: event.tid,
            site: sites.add(
                event.origin,
                matches!(event.kind, EventKind::Sample),
                event.span.ns(),
            ),
            device: analysis.text(event.origin.device),
            kind: event.kind,
        }));
        let key = |part: &GapPart| (part.gap, part.origin.process, part.origin.device);
        let gaps = recorder.parts.chunk_by(|a, b| key(a) == key(b));
        let mut gaps = Vec::from_iter(gaps.map(|parts| Gap {
            process: places[&parts[0].origin.process],
            device: analysis.text(parts[0].origin.device),
            span: parts[0].gap,
            causes: sites.add_causes(parts),
        }));
        gaps.sort_by_key(|gap| gap.span.start);
        let process = |id: &ProcessId| process(analysis, *id, &recorder.wanted[id]);
        Ok(Self {
            span,
            recording_start: source.start()?.unwrap_or(span.start),
            processes: ids.iter().map(process).collect(),
            loops,
            events,
            gaps,
            sites: sites.samples,
        })
    }
}

/// The processes that have selected events, in the order of [`Trace::processes`].
fn process_ids(analysis: &Analysis) -> Vec<ProcessId> {
    let source = &analysis.source;
    let users = HashSet::from_iter(analysis.timeline().usages.iter().map(|it| it.process));
    let mut ids = HashSet::from_iter(analysis.totals().process_spans.keys().copied());
    ids.extend(analysis.steps.loops.iter().map(|it| it.process));
    let mut ids = Vec::from_iter(ids);
    ids.sort_by_cached_key(|id| {
        let rank = analysis.nccl.members.rank(source, *id);
        let rank = rank.and_then(|rank| rank.parse::<u64>().ok());
        let job = source.catalog.job(*id);
        (
            !users.contains(id),
            job,
            rank,
            source.process_ref(*id),
            id.0,
        )
    });
    ids
}

fn process(analysis: &Analysis, id: ProcessId, detailed: &Spans) -> Process {
    let source = &analysis.source;
    let usages = analysis.timeline().usages.iter();
    let devices = usages.filter(|usage| usage.process == id);
    let devices = BTreeSet::from_iter(devices.map(|usage| source.text(usage.device)));
    let phases = analysis.steps.phases.iter().filter(|it| it.process == id);
    let known = source.catalog.processes.get(&id);
    // Aggregates stand in for the events before this time.
    let raw = Span::new(analysis.totals().aggregated.end, i64::MAX);
    Process {
        process_ref: source.process_ref(id),
        rank: analysis.nccl.members.rank(source, id),
        start: known.map_or(analysis.scanned.span.start, |(it, _)| it.start.0),
        devices: devices.into_iter().collect(),
        phases: phases.map(|it| (it.span, it.phase)).collect(),
        detailed: (detailed.inside(analysis.scanned.span.intersect(raw))).collect(),
    }
}

/// Finds the gaps in `excerpts`, and the collectives in each step that several processes take.
fn sweep(
    source: &mut Source,
    ids: &[ProcessId],
    loops: &[Loop],
    excerpts: &[Excerpt],
) -> Result<Recorder, Error> {
    let mut recorder = Recorder::default();
    for id in ids {
        let own = (excerpts.iter()).filter(|it| it.process.is_none_or(|other| other == *id));
        recorder.wanted.insert(*id, own.map(|it| it.span).collect());
    }
    let is_shared = |it: &&Loop| it.steps.iter().any(|s| s.process != it.steps[0].process);
    for step in loops.iter().filter(is_shared).flat_map(|it| &it.steps) {
        recorder.watch_collectives(ids[step.process], step.span);
    }
    let mut plan = Plan::for_profile(ProfileType::GpuIdle);
    plan.tables.retain(|table| *table != Table::Aggregates);
    plan.recorder = Some(recorder);
    Ok(scan(source, &plan)?.timeline.recorder.unwrap_or_default())
}

/// Numbers the origins of events and gaps.
struct Sites<'a> {
    analysis: &'a Analysis,
    stacks: HashMap<StackId, Stack>,
    places: HashMap<Origin, usize>,
    samples: Vec<Sample>,
}

impl Sites<'_> {
    fn add(&mut self, origin: Origin, is_sampled: bool, ns: u64) -> usize {
        let Analysis {
            source, group_by, ..
        } = self.analysis;
        let place = *self.places.entry(origin).or_insert_with(|| {
            let stack = |id| self.stacks.get(&id).cloned().unwrap_or_else(not_stored);
            self.samples.push(Sample {
                labels: source.labels(&origin, group_by),
                process: source.catalog.process_name(origin.process).into(),
                stack: origin.stack.map_or_else(|| Stack::new([]), stack),
                is_sampled,
                operation: self.analysis.text(origin.operation),
                short_names: source.short_names(),
                count: 0,
                value: 0,
                estimated: false,
            });
            self.samples.len() - 1
        });
        let sample = &mut self.samples[place];
        sample.count += 1;
        sample.value = sample.value.saturating_add(ns);
        place
    }

    fn add_causes(&mut self, parts: &[GapPart]) -> Vec<(usize, u64)> {
        let sums = sum_by(parts.iter().map(|part| {
            let origin = Origin {
                operation: Some(self.analysis.source.names.intern(part.cause)),
                ..part.origin.without_range()
            };
            (self.add(origin, true, part.ns), part.ns)
        }));
        ranked(sums, |(_, ns)| *ns)
    }
}
