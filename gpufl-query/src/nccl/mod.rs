//! Distributed jobs: their collectives, and the ranks that hold the others up.

mod calls;
mod collectives;
mod hangs;
mod members;
mod spinning;

pub use self::collectives::{Collective, Timing, Timings};
pub use self::hangs::{Hang, HangRank, Standing};
use self::members::Members;
use crate::Error;
use crate::scan::Scan;
use crate::source::Source;
use crate::steps::Steps;

/// What the tables `collectives` and `communicators` say.
pub struct Nccl {
    pub collectives: Vec<Collective>,
    /// Those of the steady state.
    pub timings: Timings,
    pub hangs: Vec<Hang>,
    pub late_rank: Option<Hang>,
    pub members: Members,
}

pub fn read(source: &Source, scanned: &Scan, steps: &Steps) -> Result<Nccl, Error> {
    let members = Members::read(source, source.time_range.end)?;
    let (collectives, timings) = collectives::read(source, scanned, steps, &members)?;
    Ok(Nccl {
        collectives,
        timings,
        hangs: hangs::find(source, &members)?,
        late_rank: hangs::longest_past(source, &members)?,
        members,
    })
}
