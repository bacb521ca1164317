//! When each GPU may have run work that was not traced. Another process's gaps are then not known to be idle.

use foldhash::{HashMap, HashSet};
use gpufl_store::coverage_state::WINDOW;
use gpufl_store::{CoverageColumns, ProcessId, ProfileType, Table};

use super::strangers::Strangers;
use crate::Error;
use crate::coverage::{Coverage, MAX_LAG_NS, may_hide_work};
use crate::math::intervals::{Span, Spans};
use crate::source::columns::{CachedColumn, column};
use crate::source::{Name, Source};

/// The times at which some process on one GPU was not traced.
#[derive(Default)]
pub struct Blind {
    pub events: Spans,
    /// The same without the time between windows, which the weights in aggregates stand for.
    pub aggregates: Spans,
}

/// The GPUs of each process. `None` stands for launches with no GPU record.
type Uses = HashMap<ProcessId, HashSet<Option<Name>>>;

/// By GPU, for those that several processes use.
pub fn find(source: &Source, coverage: &Coverage) -> Result<HashMap<Name, Blind>, Error> {
    let mut hidden = HashMap::<ProcessId, Blind>::default();
    for (id, covered) in &coverage.processes {
        let between = covered
            .sampled
            .inside(Span::ALL)
            .flat_map(|span| covered.traced.outside(span));
        let events = Spans::from_iter(covered.untraced.inside(Span::ALL).chain(between));
        if events.touches(Span::ALL) {
            let aggregates = covered.untraced.clone();
            hidden.insert(*id, Blind { events, aggregates });
        }
    }
    for (id, span) in not_yet_stored(source)? {
        let traced = coverage.processes.get(&id).map(|covered| &covered.traced);
        for part in traced.map_or(vec![span], |traced| traced.outside(span)) {
            hidden.entry(id).or_default().events.insert(part);
        }
    }
    let mut blind = HashMap::<Name, Blind>::default();
    let strangers = Strangers::read(source)?;
    if source.catalog.processes.len() < 2 {
        hidden.clear();
    }
    if hidden.is_empty() && strangers.is_empty() {
        return Ok(blind);
    }
    let (worked, held) = (
        uses(source, Table::Aggregates)?,
        uses(source, Table::ProcessMetrics)?,
    );
    let is_on = |id: &ProcessId, gpu| {
        let mut both = [&worked, &held].into_iter().filter_map(|uses| uses.get(id));
        both.any(|gpus| gpus.contains(&Some(gpu)))
    };
    for (gpu, spans) in strangers.times(source, coverage, is_on)? {
        let all = blind.entry(gpu).or_default();
        for span in spans.inside(Span::ALL) {
            all.events.insert(span);
            all.aggregates.insert(span);
        }
    }
    let known = |id: &ProcessId| {
        let gpus =
            |uses: &Uses| Vec::from_iter(uses.get(id).into_iter().flatten().flatten().copied());
        Some(gpus(&worked))
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| gpus(&held))
    };
    let host = |id: &ProcessId| source.catalog.processes.get(id).map(|it| &it.1);
    let mut users = HashMap::<_, HashMap<Name, HashSet<ProcessId>>>::default();
    for id in worked.keys().chain(held.keys()) {
        for gpu in known(id) {
            users
                .entry(host(id))
                .or_default()
                .entry(gpu)
                .or_default()
                .insert(*id);
        }
    }
    let measured = HashSet::from_iter(held.keys().map(host));
    for (id, own) in &hidden {
        // Where NVML lists processes, one that it never listed and that launched nothing has no GPU.
        let gpus = known(id);
        let launches = worked.get(id).is_some_and(|gpus| gpus.contains(&None));
        let may_use_any = gpus.is_empty() && (launches || !measured.contains(&host(id)));
        for (gpu, users) in users.get(&host(id)).into_iter().flatten() {
            if may_use_any || gpus.contains(gpu) && users.len() > 1 {
                let all = blind.entry(*gpu).or_default();
                own.events
                    .inside(Span::ALL)
                    .for_each(|span| all.events.insert(span));
                own.aggregates
                    .inside(Span::ALL)
                    .for_each(|span| all.aggregates.insert(span));
            }
        }
    }
    Ok(blind)
}

fn uses(source: &Source, table: Table) -> Result<Uses, Error> {
    let mut uses = Uses::default();
    let columns = ["process_id", "device_uuid", "profile_type"];
    for part in source.parts(table, source.time_range, &columns)? {
        for batch in part.batches() {
            let batch = batch?;
            let Some(processes) = column::<ProcessId>(&batch, "process_id") else {
                continue;
            };
            let mut gpus = CachedColumn::new(&batch, "device_uuid");
            let mut types = CachedColumn::new(&batch, "profile_type");
            for row in 0..batch.num_rows() {
                let gpu = gpus.get(row, |uuid| uuid.map(|uuid| source.names.intern(uuid)));
                if gpu.is_some()
                    || types.get(row, |name| name == Some(ProfileType::Launches.name()))
                {
                    uses.entry(processes.get(row)).or_default().insert(gpu);
                }
            }
        }
    }
    Ok(uses)
}

/// In a store that is being written, a process that was last seen untraced may still be so.
fn not_yet_stored(source: &Source) -> Result<Vec<(ProcessId, Span)>, Error> {
    let Span { start, end } = source.time_range;
    let around = Span::new(
        start.saturating_sub(MAX_LAG_NS),
        end.saturating_add(MAX_LAG_NS),
    );
    let parts = source.parts(Table::Coverage, around, &[])?;
    let live = parts.iter().filter(|part| !part.is_finished());
    let live = HashSet::from_iter(live.map(|part| part.segment().recording));
    let mut last = HashMap::<ProcessId, (i64, bool)>::default();
    for part in parts
        .iter()
        .filter(|part| live.contains(&part.segment().recording))
    {
        for batch in part.batches() {
            let batch = batch?;
            let columns = CoverageColumns::new(&batch);
            for row in (0..batch.num_rows()).filter(|row| columns.state.get(*row) != WINDOW) {
                let end = Span::lasting(columns.start.get(row).0, columns.duration_ns.get(row)).end;
                let state = (end, may_hide_work(columns.state.get(row)));
                let known = last.entry(columns.process_id.get(row)).or_insert(state);
                *known = state.max(*known);
            }
        }
    }
    let newest = last.values().map(|state| state.0).max().unwrap_or(0);
    last.retain(|_, (end, is_hidden)| *is_hidden && end.saturating_add(MAX_LAG_NS) > newest);
    Ok(last
        .into_iter()
        .map(|(id, (end, _))| (id, Span::lasting(end, MAX_LAG_NS as u64)))
        .collect())
}
