//! Writes tracks, slices, counters and samples as Perfetto packets, each string once.

use std::io::{self, Write};

use foldhash::HashMap;
use gpufl_proto::Message;
use gpufl_proto::perfetto::trace_packet::SequenceFlags;
use gpufl_proto::perfetto::track_event::Type;
use gpufl_proto::perfetto::{
    DebugAnnotation, InternedData, InternedString, PerfSample, Trace, TracePacket, TrackDescriptor,
    TrackEvent,
};
use gpufl_query::rows::Span;

use crate::escape::plain;

/// Beyond this many strings, they are forgotten and sent again as they are needed.
const MAX_STRINGS: usize = 100_000;

/// Each sequence of packets has strings of its own, so samples keep theirs when events forget.
const EVENT_SEQUENCE: u32 = 1;
const SAMPLE_SEQUENCE: u32 = 2;

/// A track's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Track(pub u64);

pub enum Argument<'a> {
    Number(u64),
    Text(&'a str),
}

/// Something that happened on a track.
#[derive(Default)]
pub struct Slice<'a> {
    pub category: &'a str,
    pub name: &'a str,
    pub arguments: Vec<(&'static str, Argument<'a>)>,
    /// The id of a flow that starts here, which Perfetto draws as an arrow.
    pub flow_from: Option<u64>,
    /// The id of one that ends here.
    pub flow_to: Option<u64>,
}

#[derive(Clone, Copy)]
enum List {
    Categories,
    Names,
    ArgumentNames,
    ArgumentValues,
}

pub struct Writer<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    strings: [HashMap<String, u64>; 4],
    /// The strings that the next packet must bring.
    unsent: InternedData,
    is_cleared: bool,
    has_samples: bool,
    last_id: u64,
    /// How many slices and samples there have been.
    pub events: u64,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self {
            out,
            buffer: Vec::new(),
            strings: Default::default(),
            unsent: InternedData::default(),
            is_cleared: true,
            has_samples: false,
            last_id: 0,
            events: 0,
        }
    }

    /// An id for a track or a flow.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn track(&mut self, descriptor: TrackDescriptor) -> io::Result<Track> {
        let uuid = self.new_id();
        let descriptor = TrackDescriptor {
            uuid,
            name: plain(&descriptor.name).into(),
            ..descriptor
        };
        self.packet(TracePacket {
            track_descriptor: Some(descriptor),
            ..Default::default()
        })?;
        Ok(Track(uuid))
    }

    /// A slice, or an instant where `span` is empty.
    pub fn slice(&mut self, track: Track, span: Span, slice: &Slice) -> io::Result<()> {
        if span.is_empty() {
            let event = self.describe(slice);
            return self.event(track, span.start, Type::Instant, event);
        }
        self.begin(track, span.start, slice)?;
        self.end(track, span.end)
    }

    /// Opens a slice inside those that are open on `track`.
    pub fn begin(&mut self, track: Track, time: i64, slice: &Slice) -> io::Result<()> {
        let event = self.describe(slice);
        self.event(track, time, Type::SliceBegin, event)
    }

    /// Closes the innermost slice on `track`.
    pub fn end(&mut self, track: Track, time: i64) -> io::Result<()> {
        self.event(track, time, Type::SliceEnd, TrackEvent::default())
    }

    fn describe(&mut self, slice: &Slice) -> TrackEvent {
        if self.strings.iter().map(HashMap::len).sum::<usize>() > MAX_STRINGS {
            (self.strings, self.is_cleared) = (Default::default(), true);
        }
        let annotation = |(name, value): &(&str, Argument)| {
            let mut annotation = DebugAnnotation {
                name_iid: self.intern(List::ArgumentNames, name),
                ..Default::default()
            };
            match value {
                Argument::Number(number) => annotation.uint_value = Some(*number),
                Argument::Text(text) => {
                    annotation.string_value_iid = self.intern(List::ArgumentValues, text)
                }
            }
            annotation
        };
        let event = TrackEvent {
            debug_annotations: slice.arguments.iter().map(annotation).collect(),
            category_iids: vec![self.intern(List::Categories, slice.category)],

            name_iid: self.intern(List::Names, slice.name),
            flow_ids: slice.flow_from.into_iter().collect(),
            terminating_flow_ids: slice.flow_to.into_iter().collect(),
            ..Default::default()
        };
        self.events += 1;
        event
    }

    /// A CPU sample, with what it refers to that no earlier one has sent.
    pub fn sample(
        &mut self,
        time: i64,
        sample: PerfSample,
        unsent: InternedData,
    ) -> io::Result<()> {
        let mut sequence_flags = SequenceFlags::SeqNeedsIncrementalState as u32;
        if !std::mem::replace(&mut self.has_samples, true) {
            sequence_flags |= SequenceFlags::SeqIncrementalStateCleared as u32;
        }
        self.events += 1;
        self.send(TracePacket {
            timestamp: Some(time.max(0) as u64),
            trusted_packet_sequence_id: SAMPLE_SEQUENCE,
            perf_sample: Some(sample),
            interned_data: (unsent != InternedData::default()).then_some(unsent),
            sequence_flags,
            ..Default::default()
        })
    }

    pub fn counter(&mut self, track: Track, time: i64, value: f64) -> io::Result<()> {
        let event = TrackEvent {
            double_counter_value: Some(value),
            ..Default::default()
        };
        self.event(track, time, Type::Counter, event)
    }

    fn event(&mut self, track: Track, time: i64, kind: Type, event: TrackEvent) -> io::Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        self.packet(TracePacket {
            timestamp: Some(time.max(0) as u64),
            track_event: Some(TrackEvent {
                track_uuid: track.0,
                r#type: kind.into(),
                ..event
            }),
            interned_data: (unsent != InternedData::default()).then_some(unsent),
            sequence_flags: SequenceFlags::SeqNeedsIncrementalState as u32,
            ..Default::default()
        })
    }

    fn packet(&mut self, mut packet: TracePacket) -> io::Result<()> {
        packet.trusted_packet_sequence_id = EVENT_SEQUENCE;
        if std::mem::take(&mut self.is_cleared) {
            packet.sequence_flags |= SequenceFlags::SeqIncrementalStateCleared as u32;
        }
        self.send(packet)
    }

    fn send(&mut self, packet: TracePacket) -> io::Result<()> {
        self.buffer.clear();
        let packet = Some(packet);
        Trace { packet }.encode(&mut self.buffer)?;
        self.out.write_all(&self.buffer)
    }

    fn intern(&mut self, list: List, text: &str) -> u64 {
        let known = &mut self.strings[list as usize];
        if let Some(iid) = known.get(text) {
            return *iid;
        }
        let iid = known.len() as u64 + 1;
        known.insert(text.into(), iid);
        let unsent = match list {
            List::Categories => &mut self.unsent.event_categories,
            List::Names => &mut self.unsent.event_names,
            List::ArgumentNames => &mut self.unsent.debug_annotation_names,
            List::ArgumentValues => &mut self.unsent.debug_annotation_string_values,
        };
        unsent.push(InternedString {
            iid,
            text: plain(text).into(),
        });
        iid
    }
}
