//! Writes CPU samples as Perfetto's own, so that it draws a flame graph of any selected time.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use gpufl_proto::perfetto::{self, InternedData, InternedString, PerfSample};
use gpufl_query::View;
use gpufl_query::frames::short_label;
use gpufl_query::rows::Row;
use gpufl_store::{CpuSampleColumns, Frame, RecordBatch, Stack, StackId};

use super::tracks::Tracks;
use crate::escape::plain;

/// The ids of what has been sent. Each stack, frame and library is sent with its first sample.
#[derive(Default)]
pub struct Samples {
    stacks: HashMap<StackId, u64>,
    frames: HashMap<(String, u64), u64>,
    libraries: HashMap<Option<Arc<str>>, u64>,
    unsent: InternedData,
}

impl Samples {
    pub fn write(
        &mut self,
        tracks: &mut Tracks,
        (stacks, view): (&HashMap<StackId, Stack>, View),
        batch: &RecordBatch,
        rows: &[Row],
    ) -> io::Result<()> {
        let tids = CpuSampleColumns::new(batch).tid;
        for row in rows {
            let (process, tid) = (row.origin.process, tids.get(row.index));
            tracks.thread(process, tid)?;
            let stack = row.origin.stack.and_then(|id| stacks.get(&id));
            let sample = PerfSample {
                pid: tracks.process(process)?.1 as u32,
                tid,
                callstack_iid: stack.map_or(0, |stack| self.stack(stack, view)),
            };
            let unsent = std::mem::take(&mut self.unsent);
            tracks.writer.sample(row.span.start, sample, unsent)?;
        }
        Ok(())
    }

    fn stack(&mut self, stack: &Stack, view: View) -> u64 {
        if let Some(iid) = self.stacks.get(&stack.id()) {
            return *iid;
        }
        let shown = view.apply_to_sampled(stack);
        let frame_ids = Vec::from_iter(shown.frames().iter().map(|frame| self.frame(frame)));
        let iid = self.stacks.len() as u64 + 1;
        self.stacks.insert(stack.id(), iid);
        let callstack = perfetto::Callstack { iid, frame_ids };
        self.unsent.callstacks.push(callstack);
        iid
    }

    fn frame(&mut self, frame: &Frame) -> u64 {
        let (name, mapping_id) = (short_label(frame), self.library(frame));
        let iid = self.frames.len() as u64 + 1;
        let key = (name, mapping_id);
        *self.frames.entry(key).or_insert_with_key(|(name, _)| {
            let text = plain(name).into();
            self.unsent
                .function_names
                .push(InternedString { iid, text });
            self.unsent.frames.push(perfetto::Frame {
                iid,
                function_name_id: iid,
                mapping_id,
            });
            iid
        })
    }

    /// Perfetto needs a library for every frame, so Python's frames and markers share one.
    fn library(&mut self, frame: &Frame) -> u64 {
        let iid = self.libraries.len() as u64 + 1;
        let entry = self.libraries.entry(frame.module.clone());
        *entry.or_insert_with_key(|name| {
            let text = plain(name.as_deref().unwrap_or("[no library]")).into();
            self.unsent.mapping_paths.push(InternedString { iid, text });
            self.unsent.mappings.push(perfetto::Mapping {
                iid,
                path_string_ids: vec![iid],
            });
            iid
        })
    }
}
