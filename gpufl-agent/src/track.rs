//! Follows processes as they come and go: attaches probes, unwinds new stacks, and teaches them to
//! eBPF. This is the last stage that looks at a live process.

mod attach;
mod census;
mod claims;
mod follow;
mod kernel_names;
mod keys;
mod known;
mod obstacle;
mod pages;
mod process;
mod select;
mod throttle;
mod unwind;

use std::sync::{Arc, Mutex, PoisonError};

use gpufl_abi::batch::{Reader, State, Tag};
use gpufl_abi::control::Tracing;
use gpufl_abi::ring::{Blob, Content, Event, Header, Source};

pub use self::attach::{Attacher, is_libcuda};
use self::census::Census;
use self::follow::Workshop;
use self::pages::Pages;
use self::process::Process;
pub use self::select::{Policy, Selection};
use crate::capture::{Change, Record, Round};
use crate::clock::{MILLISECOND, SECOND};
use crate::losses;
use crate::probes::{LossCounters, Tables};
use crate::shim::{ControlAddress, Teacher};
use crate::step::{Item, Step};

/// How long a process is kept after it ends, for records that a ring still holds.
const LINGER: u64 = SECOND;
const CHORE_INTERVAL: u64 = 250 * MILLISECOND;
const SWEEP_INTERVAL: u64 = 2 * SECOND;

/// What other threads may want to know.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    pub shims: Vec<ControlAddress>,
    pub map_entries: usize,
}

pub struct Tracker {
    census: Census,
    workshop: Workshop,
    pages: Pages,
    losses: LossCounters,
    overview: Arc<Mutex<Overview>>,
    next_chores: u64,
    next_sweep: u64,
}

impl Tracker {
    /// Finds the processes that are running already.
    pub fn new(
        policy: Policy,
        attacher: Attacher,
        tables: Tables,
        teacher: Teacher,
        losses: LossCounters,
        now: u64,
    ) -> Self {
        let mut census = Census::new();
        census.scan(&policy);
        let mut workshop = Workshop::new(policy, attacher, tables, teacher, now);
        census.review(&mut workshop, now);
        Self {
            census,
            workshop,
            pages: Pages::default(),
            losses,
            overview: Arc::default(),
            next_chores: 0,
            next_sweep: 0,
        }
    }

    pub fn overview(&self) -> Arc<Mutex<Overview>> {
        self.overview.clone()
    }

    pub fn track(&mut self, round: &mut Round) -> Step {
        let mut step = Step {
            now: round.now,
            partial: round.partial,
            ..Step::default()
        };
        for record in round.sideband.drain(..) {
            if let Change::Lost { count } = record.change {
                step.losses.push((losses::PROCESS_EVENTS_LOST, count));
            }
            self.census.apply(record, &mut self.workshop);
        }
        self.census.review(&mut self.workshop, round.now);
        for record in round.calls.iter().chain(round.activity.iter()) {
            match record {
                Record::Event(event) => self.event(event, round.now),
                Record::Blob(blob, bytes) => match Content::from_raw(blob.header.content) {
                    Some(Content::StackPage) => self.pages.add(&blob, bytes),
                    Some(Content::ReturnAddress) => _ = self.pages.restore(&blob, bytes),
                    _ => self.blob(blob, bytes, round.now),
                },
            }
        }
        if round.now >= self.next_chores {
            self.next_chores = round.now + CHORE_INTERVAL;
            self.collect_losses(&mut step);
            self.chores(round.now, round.partial);
        }
        step.items = std::mem::take(&mut self.workshop.items);
        step
    }

    /// Ends what has ended, and detaches from the rest.
    pub fn finish(mut self, now: u64) -> Step {
        let mut step = Step {
            now,
            ..Step::default()
        };
        self.collect_losses(&mut step);
        self.census.retire(&mut self.workshop, u64::MAX);
        step.items = self.workshop.items;
        step
    }

    /// The process that a record came from, if it is one of ours.
    fn sender<'a>(
        census: &'a mut Census,
        workshop: &mut Workshop,
        header: &Header,
        uses_gpu: bool,
        now: u64,
    ) -> Option<&'a mut Process> {
        let (process, is_new) = census.find_or_adopt(header.pid, header.time_ns)?;
        // One that was adopted just now may use a GPU, and has had no review.
        if uses_gpu && (!process.uses_gpu || is_new) {
            process.uses_gpu = true;
            workshop.review(process, now);
        }
        let is_first = !process.announced;
        let is_followed = workshop.announce(process);
        if is_first && uses_gpu {
            workshop.report_probes(process, now);
        }
        is_followed.then_some(process)
    }

    fn event(&mut self, event: Event, now: u64) {
        let pages = self.pages.take(&event);
        let uses_gpu = event.source != Source::Sample as u8;
        if let Some(process) = Self::sender(
            &mut self.census,
            &mut self.workshop,
            &event.header,
            uses_gpu,
            now,
        ) {
            self.workshop.teach(process, &event);
            self.workshop.event(process, event, &pages, now);
        }
    }

    fn blob(&mut self, blob: Blob, bytes: &[u8], now: u64) {
        let is_batch = blob.header.content == Content::Batch as u32;
        let Some(process) = Self::sender(
            &mut self.census,
            &mut self.workshop,
            &blob.header,
            is_batch,
            now,
        ) else {
            return;
        };
        if is_batch {
            self.workshop.known_calls(process, blob.header, bytes, now);
            if let Some(state) = last_state(bytes) {
                self.workshop.shim_said(process, state, now);
                // A stop must flush this shim, however soon it comes.
                let mut overview = self.overview.lock().unwrap_or_else(PoisonError::into_inner);
                for shim in process.shims() {
                    if !overview.shims.contains(&shim) {
                        overview.shims.push(shim);
                    }
                }
            }
            self.workshop.items.push((
                process.key,
                Item::Batch {
                    time: blob.header.time_ns,
                    bytes: bytes.into(),
                },
            ));
        } else {
            self.workshop
                .items
                .push((process.key, Item::Blob(blob, bytes.into())));
            self.workshop.charge(process, bytes.len());
        }
    }

    fn collect_losses(&mut self, step: &mut Step) {
        let census = &mut self.census;
        for (pid, reason, count) in self.losses.collect(|pid| census.knows(pid)) {
            match census
                .find(pid, step.now)
                .filter(|process| process.announced)
            {
                Some(process) => self.workshop.items.push((
                    process.key,
                    Item::Lost {
                        reason: reason.name(),
                        count,
                    },
                )),
                None => step.losses.push((reason.name(), count)),
            }
        }
    }

    fn chores(&mut self, now: u64, partial: bool) {
        if !partial {
            self.census
                .retire(&mut self.workshop, now.saturating_sub(LINGER));
            self.pages.forget_before(now.saturating_sub(LINGER));
        }
        self.census.retry();
        self.workshop
            .reconcile(self.census.live_mut().collect(), now);
        let mut overview = self
            .overview
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        overview.shims = self
            .census
            .live_mut()
            .flat_map(|process| process.shims())
            .collect();
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.census.audit(&mut self.workshop, now);
            overview.map_entries = self.workshop.sweep(self.census.live_mut(), now);
        }
        *self.overview.lock().unwrap_or_else(PoisonError::into_inner) = overview;
    }
}

fn last_state(batch: &[u8]) -> Option<Tracing> {
    let record = Reader::new(batch)
        .ok()?
        .flatten()
        .filter(|record| record.tag == Some(Tag::State))
        .last()?;
    Tracing::from_raw(record.body::<State>().ok()?.tracing)
}
