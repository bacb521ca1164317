//! The stacks, processes and devices of the rows at hand. A store may hold months of them, so only
//! those in use are read, from the rows' own recording, around their date.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use gpufl_query::View;
use gpufl_store::*;

/// Past this, what the rows at hand do not need is forgotten.
const MAX_CACHED: usize = 4096;

#[derive(Default)]
pub(super) struct Lookups {
    /// With only the frames that are shown.
    stacks: HashMap<StackId, Stack>,
    /// Those of CPU samples, which show other frames.
    sampled_stacks: HashMap<StackId, Stack>,
    pub processes: HashMap<ProcessId, Process>,
    /// The finished files of `processes` that those are up to date with.
    read_parts: HashSet<String>,
    /// The model, by UUID.
    pub devices: HashMap<String, String>,
}

impl Lookups {
    pub fn stacks(&self, profile_type: ProfileType) -> &HashMap<StackId, Stack> {
        match profile_type.is_sampled() {
            true => &self.sampled_stacks,
            false => &self.stacks,
        }
    }

    /// Loads what `batches` of `segment` refer to, as far as the store has it.
    pub fn load(
        &mut self,
        store: &Store,
        segment: SegmentId,
        batches: &[RecordBatch],
        view: View,
    ) -> Result<()> {
        let (mut stacks, mut sampled) = (HashSet::new(), HashSet::new());
        let (mut processes, mut devices) = (HashSet::new(), HashSet::new());
        for batch in batches {
            let columns = AggregateColumns::new(batch);
            for row in 0..batch.num_rows() {
                match ProfileType::from_name(columns.profile_type.get(row)) {
                    Some(kind) if kind.is_sampled() => sampled.insert(columns.stack_id.get(row)),
                    _ => stacks.insert(columns.stack_id.get(row)),
                };
                processes.insert(columns.process_id.get(row));
                devices.extend(columns.device_uuid.get(row));
            }
        }
        let devices = devices.into_iter().map(String::from).collect();
        let of = |table| (store, SegmentId { table, ..segment });
        let load = |cache, wanted, apply: fn(View, &Stack) -> Stack| {
            fill(cache, wanted, of(Table::Stacks), |batch, row, wanted| {
                let columns = StackColumns::new(batch);
                wanted
                    .take(&columns.stack_id.get(row))
                    .map(|id| (id, apply(view, &columns.get(row))))
            })
        };
        load(&mut self.stacks, stacks, View::apply)?;
        load(&mut self.sampled_stacks, sampled, View::apply_to_sampled)?;
        self.read_processes(&processes, of(Table::Processes))?;
        fill(
            &mut self.devices,
            devices,
            of(Table::Devices),
            |batch, row, wanted| {
                let columns = DeviceColumns::new(batch);
                wanted
                    .take(columns.device_uuid.get(row))
                    .map(|uuid| (uuid, columns.model.get(row).into()))
            },
        )
    }

    /// A process's labels can change, and its last row has them. So every new file is read.
    fn read_processes(
        &mut self,
        wanted: &HashSet<ProcessId>,
        near: (&Store, SegmentId),
    ) -> Result<()> {
        if self.processes.len().max(self.read_parts.len()) > MAX_CACHED {
            (self.processes, self.read_parts) = Default::default();
        }
        let lacks_one = wanted.iter().any(|id| !self.processes.contains_key(id));
        for part in parts_near(near)? {
            if !lacks_one && self.read_parts.contains(&part.name()) {
                continue;
            }
            for batch in part.batches() {
                let batch = batch?;
                let columns = ProcessColumns::new(&batch);
                for row in 0..batch.num_rows() {
                    let id = columns.process_id.get(row);
                    if wanted.contains(&id) || self.processes.contains_key(&id) {
                        self.processes.insert(id, columns.get(row));
                    }
                }
            }
            (self.read_parts).extend(part.is_finished().then(|| part.name()));
        }
        Ok(())
    }
}

/// The files of that table and recording around that date, with the date's own last.
fn parts_near((store, like): (&Store, SegmentId)) -> Result<Vec<Part>> {
    // A window near midnight stands for time on both sides of it.
    let day_before = like.date.start().before(LONGEST_REST).date();
    let scan = store.scan(like.table).dates(day_before..=like.date.next());
    let mut parts = scan.parts()?;
    parts.retain(|part| part.segment().recording == like.recording);
    parts.sort_by_key(|part| part.segment().date == like.date);
    Ok(parts)
}

fn fill<K: Eq + Hash, V>(
    cache: &mut HashMap<K, V>,
    mut wanted: HashSet<K>,
    near: (&Store, SegmentId),
    take: impl Fn(&RecordBatch, usize, &mut HashSet<K>) -> Option<(K, V)>,
) -> Result<()> {
    if cache.len() > MAX_CACHED {
        cache.retain(|key, _| wanted.contains(key));
    }
    wanted.retain(|key| !cache.contains_key(key));
    if wanted.is_empty() {
        return Ok(());
    }
    // Read the date's newest files first: a key that the cache lacks was most likely stored lately.
    for batch in parts_near(near)?.iter().rev().flat_map(Part::batches) {
        let batch = batch?;
        cache.extend((0..batch.num_rows()).filter_map(|row| take(&batch, row, &mut wanted)));
        if wanted.is_empty() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn stack() -> Stack {
        Stack::new([Frame::new(FrameKind::Native, "main")])
    }

    /// Stores one aggregate of a process with this rank, and finishes its files.
    fn store_one(writer: &mut Writer, time: Timestamp, rank: &str) {
        let process = Process {
            id: ProcessId(1),
            pid: 1,
            name: "job".into(),
            start: time,
            labels: [("rank".into(), rank.into())].into(),
        };
        writer.note_new_labels();
        writer.aggregate(&Contribution {
            time,
            profile_type: ProfileType::GpuTime,
            process: &process,
            device: None,
            stack: &stack(),
            operation: None,
            range_path: None,
            estimated: true,
            count: 1,
            value: 1,
        });
        writer.flush(time).unwrap();
        writer
            .flush(time.after(WriterOptions::default().segment_age))
            .unwrap();
    }

    fn new_writer(time: Timestamp) -> (tempfile::TempDir, Writer) {
        let (folder, recording) = (
            tempfile::tempdir().unwrap(),
            Recording::new("host", "agent", time),
        );
        let writer = Writer::open(folder.path(), recording, WriterOptions::default()).unwrap();
        (folder, writer)
    }

    #[test]
    fn a_process_gets_its_new_labels_and_no_finished_file_is_read_twice() {
        let start = Timestamp::now().date().start();
        let ((folder, mut writer), mut lookups) = (new_writer(start), Lookups::default());
        for (hour, rank) in [(1, "0"), (2, "7")] {
            store_one(
                &mut writer,
                start.after(Duration::from_secs(3600 * hour)),
                rank,
            );
            let store = Store::open(&[folder.path()]).unwrap();
            let part = store.scan(Table::Aggregates).parts().unwrap().remove(0);
            let batches = Vec::from_iter(part.batches().map(Result::unwrap));
            lookups
                .load(&store, part.segment(), &batches, View::All)
                .unwrap();
            let process = lookups.processes.get_mut(&ProcessId(1)).unwrap();
            assert_eq!(process.labels["rank"], rank);

            process.name = "cached".into();
            lookups
                .load(&store, part.segment(), &batches, View::All)
                .unwrap();
            assert_eq!(lookups.processes[&ProcessId(1)].name, "cached");
        }
    }

    #[test]
    fn a_stack_is_found_on_the_dates_around_its_rows() {
        let time = Timestamp::now();
        let (folder, mut writer) = new_writer(time);
        store_one(&mut writer, time, "0");
        let store = Store::open(&[folder.path()]).unwrap();
        let part = store.scan(Table::Aggregates).parts().unwrap().remove(0);
        let batches = Vec::from_iter(part.batches().map(Result::unwrap));
        for date in [
            time.date().start().before(LONGEST_REST).date(),
            time.date().next(),
        ] {
            let (mut lookups, segment) = (
                Lookups::default(),
                SegmentId {
                    date,
                    ..part.segment()
                },
            );
            lookups.load(&store, segment, &batches, View::All).unwrap();
            assert!(lookups.stacks.contains_key(&stack().id()) && lookups.processes.len() == 1);
        }
    }
}
