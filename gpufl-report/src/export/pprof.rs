//! A profile as a pprof file.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use gpufl_proto::Message;
use gpufl_proto::pprof_encoder::Encoder;
use gpufl_query::Profile;

/// Writes `profile` as a gzipped pprof file.
pub fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let mut encoder = Encoder::new(profile.profile_type, profile.start, profile.end);
    for sample in &profile.samples {
        let mut labels = sample.labels.clone();
        if sample.estimated {
            labels.insert("estimated".into(), "true".into());
        }
        let (frames, operation) = (sample.stack.frames(), sample.operation.as_deref());
        encoder.add(&sample.process, frames, operation, &labels, sample.value);
    }
    let mut out = GzEncoder::new(out, Compression::default());
    out.write_all(&encoder.finish().encode_to_vec())?;
    out.finish().map(drop)
}
