//! Compares the ranks' kernels for one call, since ranks may take turns at being late.

use foldhash::HashMap;

use super::collectives::{Class, Timing, Timings};

/// Beyond it, half of the calls are left out from then on.
const MAX_CALLS: usize = 1 << 18;

/// One call's kernels, in the ranks that have traced it.
struct Call {
    least_ns: u64,
    ranks: usize,
}

/// An even sample of the calls, by class and sequence number.
#[derive(Default)]
pub struct Calls {
    sampled: HashMap<(Class, u64), Call>,
    halvings: u32,
}

/// Multiples of the golden ratio sample each call of a step equally often, whatever the step's length.
fn is_sampled(sequence: u64, halvings: u32) -> bool {
    sequence.wrapping_mul(0x9e37_79b9_7f4a_7c15).leading_zeros() >= halvings
}

impl Calls {
    pub fn add(&mut self, class: Class, sequence: u64, ns: u64) {
        if !is_sampled(sequence, self.halvings) {
            return;
        }
        let call = self.sampled.entry((class, sequence)).or_insert(Call {
            least_ns: ns,
            ranks: 0,
        });
        call.least_ns = call.least_ns.min(ns);
        call.ranks += 1;
        if self.sampled.len() > MAX_CALLS {
            self.halvings += 1;
            (self.sampled).retain(|key, _| is_sampled(key.1, self.halvings));
        }
    }

    /// For each class of several ranks, the mean time that its kernels would take with no wait. It is that
    /// of the last rank to each call that all have traced, or of the rank that waits least on average.
    pub fn moving_ns(&self, timings: &Timings) -> HashMap<Class, f64> {
        let mut shortest = HashMap::<Class, Timing>::default();
        for ((class, _), call) in &self.sampled {
            if timings.get(class).is_some_and(|it| it.len() == call.ranks) {
                (shortest.entry(*class).or_default()).add(call.least_ns);
            }
        }
        let several = timings.iter().filter(|(_, ranks)| ranks.len() > 1);
        HashMap::from_iter(several.map(|(class, ranks)| {
            let all = ranks.values().chain(shortest.get(class));
            (*class, all.map(|it| it.mean_ns()).fold(f64::MAX, f64::min))
        }))
    }
}
