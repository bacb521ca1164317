//! Builds pprof profiles from the store's frames, for both the sinks and `gpufl export`.

use std::sync::Arc;

use foldhash::HashMap;
use gpufl_store::{Frame, FrameKind, Labels, ProfileType, Timestamp};
use prost::Message;

use crate::generated::pprof;

/// The most frames in a sample. Pyroscope would cut the leaf end of a longer one.
const MAX_FRAMES: usize = 1000;
/// More than the encoding of any mapping, location or function takes.
const ENTRY_BYTES: usize = 32;

/// The name of a profile type in pprof, where a dash would not be valid.
pub fn type_name(profile_type: ProfileType) -> String {
    profile_type.name().replace('-', "_")
}

/// Builds one profile. Every id is its entry's index plus one, as Parca requires.
#[derive(Debug, Default)]
pub struct Encoder {
    profile: pprof::Profile,
    strings: HashMap<Arc<str>, i64>,
    mappings: HashMap<i64, u64>,
    functions: HashMap<(i64, i64), u64>,
    locations: HashMap<Frame, u64>,
    bytes: usize,
}

impl Encoder {
    /// An empty profile of the time from `start` to `end`.
    pub fn new(profile_type: ProfileType, start: Timestamp, end: Timestamp) -> Self {
        let mut encoder = Self::default();
        encoder.string("");
        let value_type = pprof::ValueType {
            r#type: encoder.string(&type_name(profile_type)),
            unit: encoder.string(profile_type.unit()),
        };
        let profile = &mut encoder.profile;
        (profile.sample_type, profile.period_type) = (vec![value_type], Some(value_type));
        profile.period = 1;
        profile.time_nanos = start.0;
        // Parca takes a profile with no duration for a snapshot, which it does not sum.
        profile.duration_nanos = end.0.saturating_sub(start.0).max(1);
        encoder.bytes += 2 * ENTRY_BYTES;
        encoder
    }

    /// Adds a sample whose stack, from root to leaf, is `process`, `frames` and `operation`.
    pub fn add(
        &mut self,
        process: &str,
        frames: &[Frame],
        operation: Option<&str>,
        labels: &Labels,
        value: u64,
    ) {
        let marker = |name: &str| Frame::new(FrameKind::Marker, name);
        let kept = &frames[frames.len().saturating_sub(MAX_FRAMES - 3)..];
        // A stack that ends in device frames already names its kernel.
        let on_device = frames
            .last()
            .is_some_and(|leaf| leaf.kind == FrameKind::Device);
        let operation = operation.filter(|_| !on_device).map(marker);
        let cut = (kept.len() < frames.len()).then(|| marker("[truncated]"));
        let process = marker(process);
        let from_leaf = operation
            .iter()
            .chain(kept.iter().rev())
            .chain(&cut)
            .chain([&process]);
        let location_id = from_leaf.map(|frame| self.location(frame)).collect();
        let label = labels.iter().map(|(key, value)| pprof::Label {
            key: self.string(key),
            str: self.string(value),
        });
        let (label, value) = (
            label.collect(),
            vec![i64::try_from(value).unwrap_or(i64::MAX)],
        );
        let sample = pprof::Sample {
            location_id,
            value,
            label,
        };
        self.bytes += sample.encoded_len() + 4;
        self.profile.sample.push(sample);
    }

    /// An upper bound on the size of its encoding, before compression.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The profile.
    pub fn finish(self) -> pprof::Profile {
        self.profile
    }

    fn string(&mut self, text: &str) -> i64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.profile.string_table.len() as i64;
        self.profile.string_table.push(text.into());
        self.strings.insert(text.into(), index);
        self.bytes += text.len() + 4;
        index
    }

    fn mapping(&mut self, module: &str) -> u64 {
        let filename = self.string(module);
        *self.mappings.entry(filename).or_insert_with(|| {
            let id = self.profile.mapping.len() as u64 + 1;
            // These tell every reader that there is nothing left to symbolize.
            self.profile.mapping.push(pprof::Mapping {
                id,
                filename,
                has_functions: true,
                has_filenames: true,
                has_line_numbers: true,
                has_inline_frames: true,
            });
            self.bytes += ENTRY_BYTES;
            id
        })
    }

    fn function(&mut self, frame: &Frame) -> u64 {
        let name = self.string(&frame.function);
        let filename = self.string(frame.file.as_deref().unwrap_or_default());
        *self.functions.entry((name, filename)).or_insert_with(|| {
            let id = self.profile.function.len() as u64 + 1;
            // With a system name, readers would demangle and shorten the name their own way.
            self.profile.function.push(pprof::Function {
                id,
                name,
                system_name: 0,
                filename,
            });
            self.bytes += ENTRY_BYTES;
            id
        })
    }

    fn location(&mut self, frame: &Frame) -> u64 {
        if let Some(&id) = self.locations.get(frame) {
            return id;
        }
        let id = self.profile.location.len() as u64 + 1;
        let mapping_id = self.mapping(frame.module.as_deref().unwrap_or_default());
        let line = pprof::Line {
            function_id: self.function(frame),
            line: frame.line.unwrap_or(0).into(),
        };
        self.profile.location.push(pprof::Location {
            id,
            mapping_id,
            line: vec![line],
        });
        self.locations.insert(frame.clone(), id);
        self.bytes += ENTRY_BYTES;
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_stack_keeps_its_process_and_its_leaf_end() {
        let frames: Vec<_> = (0..1500)
            .map(|n| Frame::new(FrameKind::Native, format!("f{n}")))
            .collect();
        let mut encoder = Encoder::new(ProfileType::GpuTime, Timestamp(5), Timestamp(5));
        encoder.add("python", &frames, Some("gemm"), &Labels::new(), u64::MAX);
        let (bound, profile) = (encoder.bytes(), encoder.finish());
        assert!(profile.encoded_len() <= bound);
        assert_eq!(
            (profile.duration_nanos, profile.sample[0].value[0]),
            (1, i64::MAX)
        );
        let name = |&id: &u64| {
            let function = profile.location[id as usize - 1].line[0].function_id;
            profile.string_table[profile.function[function as usize - 1].name as usize].as_str()
        };
        let names: Vec<_> = profile.sample[0].location_id.iter().map(name).collect();
        assert_eq!(names[..2], ["gemm", "f1499"]);
        assert_eq!(names[MAX_FRAMES - 3..], ["f503", "[truncated]", "python"]);
    }
}
