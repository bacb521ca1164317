//! Makes each track at its first use.

use std::io;

use foldhash::{HashMap, HashSet};
use gpufl_proto::perfetto::{
    CounterDescriptor, ProcessDescriptor, ThreadDescriptor, TrackDescriptor,
};
use gpufl_query::Source;
use gpufl_query::rows::{Origin, Span};
use gpufl_store::ProcessId;

use super::writer::{Track, Writer};
use crate::escape::plain;

/// Above every pid that Linux gives out.
const FIRST_SPARE_PID: i32 = 1 << 23;

pub struct Tracks<'a> {
    pub writer: Writer<'a>,
    /// The names that the program gave, by process, kind of resource and id.
    pub given_names: HashMap<(ProcessId, String, u64), String>,
    source: &'a Source,
    group_by: &'a [String],
    /// Each with the pid that it has in the trace.
    processes: HashMap<ProcessId, (Track, i32)>,
    pids: HashSet<i32>,
    threads: HashMap<(ProcessId, u32), Track>,
    children: HashMap<(Track, String), Track>,
    /// Tracks of one name, each with the end of its last slice.
    lanes: HashMap<(Track, String), Vec<(Track, i64)>>,
}

impl<'a> Tracks<'a> {
    pub const ROOT: Track = Track(0);

    pub fn new(writer: Writer<'a>, source: &'a Source, group_by: &'a [String]) -> Self {
        Self {
            writer,
            given_names: HashMap::default(),
            source,
            group_by,
            processes: HashMap::default(),
            pids: HashSet::default(),
            threads: HashMap::default(),
            children: HashMap::default(),
            lanes: HashMap::default(),
        }
    }

    pub fn given_name(&self, process: ProcessId, resource: &str, id: u32) -> Option<&str> {
        if self.given_names.is_empty() {
            return None;
        }
        self.given_names
            .get(&(process, resource.into(), id.into()))
            .map(String::as_str)
    }

    pub fn process(&mut self, id: ProcessId) -> io::Result<(Track, i32)> {
        if let Some(known) = self.processes.get(&id) {
            return Ok(*known);
        }
        let known = self.source.process_ref(id);
        // Perfetto would merge two hosts' processes that share a pid.
        let free = i32::try_from(known.pid)
            .ok()
            .filter(|pid| self.pids.insert(*pid));
        let pid = free.unwrap_or(FIRST_SPARE_PID + self.processes.len() as i32);
        let pairs = |keys: &[String]| {
            let labels = self
                .source
                .labels(&Origin::of_process(id), keys)
                .into_iter();
            Vec::from_iter(labels.map(|(key, value)| plain(&format!("{key}={value}")).into_owned()))
        };
        let name = [pairs(self.group_by), vec![plain(&known.process).into()]].concat();
        let process_labels = pairs(&["host".into(), "pid".into(), "rank".into()]);
        let process = Some(ProcessDescriptor {
            pid: Some(pid),
            process_name: name.join(" "),
            process_labels,
        });
        let track = self.writer.track(TrackDescriptor {
            process,
            ..Default::default()
        })?;
        Ok(*self.processes.entry(id).or_insert((track, pid)))
    }

    pub fn thread(&mut self, process: ProcessId, tid: u32) -> io::Result<Track> {
        if let Some(known) = self.threads.get(&(process, tid)) {
            return Ok(*known);
        }
        let (_, pid) = self.process(process)?;
        let thread_name = plain(self.given_name(process, "thread", tid).unwrap_or("Thread")).into();
        let thread = Some(ThreadDescriptor {
            pid: Some(pid),
            tid: Some(tid.into()),
            thread_name,
        });
        let track = self.writer.track(TrackDescriptor {
            thread,
            ..Default::default()
        })?;
        Ok(*self.threads.entry((process, tid)).or_insert(track))
    }

    /// A track under `parent`. It holds a counter if it has a `unit`.
    pub fn child(&mut self, parent: Track, name: &str, unit: Option<&str>) -> io::Result<Track> {
        let key = (parent, name.to_owned());
        if let Some(known) = self.children.get(&key) {
            return Ok(*known);
        }
        let counter = unit.map(|unit| CounterDescriptor {
            unit_name: unit.into(),
        });
        let track = self.writer.track(TrackDescriptor {
            counter,
            parent_uuid: parent.0,
            name: name.into(),
            ..Default::default()
        })?;
        Ok(*self.children.entry(key).or_insert(track))
    }

    /// A track that is free during `span`. Slices on one track must nest, and kernels on one stream
    /// can overlap, so there may be several of this name. Perfetto draws them as one.
    pub fn lane(&mut self, parent: Track, name: String, span: Span) -> io::Result<Track> {
        let lanes = self.lanes.entry((parent, name.clone())).or_default();
        if let Some((track, end)) = lanes.iter_mut().find(|(_, end)| *end <= span.start) {
            *end = span.end;
            return Ok(*track);
        }
        let track = self.writer.track(TrackDescriptor {
            parent_uuid: parent.0,
            name,
            ..Default::default()
        })?;
        lanes.push((track, span.end));
        Ok(track)
    }
}
