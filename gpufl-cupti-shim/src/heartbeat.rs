//! Tells the agent each second how far the process has come in its communicators, and where it stands
//! once it stops calling them. It needs no CUPTI, so a hang shows between windows too.

use gpufl_abi::nccl::Communicator;

use crate::batch::Batch;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::{Map, communicators, new_map, stacks, transport};

const PERIOD_NS: u64 = SECOND;
/// After this long with no beat, the whole process was stopped, and that is not time spent waiting.
const SUSPENDED_NS: u64 = 10 * SECOND;
/// A process is asleep while it uses less than one part in this many of a core, or this much at once.
const ASLEEP_SHARE: u64 = 20;
const ASLEEP_BURST_NS: u64 = 100 * MILLISECOND;
/// The first stack is taken after this long with no call. Later ones come more and more seldom.
const FIRST_SNAPSHOT_NS: u64 = 2 * SECOND;
const LONGEST_SNAPSHOT_GAP_NS: u64 = 30 * SECOND;

pub struct Heartbeat {
    last_ns: u64,
    /// For each communicator: its calls at the last beat, and when they last changed.
    seen: Map<u64, (u64, u64)>,
    cpu_ns: u64,
    /// The CPU time that the program has used beyond its share as a sleeper.
    excess_cpu_ns: u64,
    awake_ns: u64,
    next_snapshot_ns: u64,
}

impl Heartbeat {
    pub const fn new() -> Self {
        Self {
            last_ns: 0,
            seen: new_map(),
            cpu_ns: 0,
            excess_cpu_ns: 0,
            awake_ns: 0,
            next_snapshot_ns: 0,
        }
    }

    pub fn poll(&mut self) {
        if clock::monotonic() >= self.last_ns + PERIOD_NS {
            self.beat();
        }
    }

    pub fn beat(&mut self) -> Option<()> {
        let now_ns = clock::monotonic();
        let elapsed_ns = now_ns - std::mem::replace(&mut self.last_ns, now_ns);
        let (mut open, threads) = {
            let all = communicators::lock_with_timeout().filter(|it| !it.open.is_empty())?;
            let open = Vec::from_iter(all.open.values().copied());
            (open, [all.last_caller, all.main_thread])
        };
        if self.seen.is_empty() {
            // This takes the loader's lock, which a rank may hold by the time that it is stuck.
            stacks::find_python();
        }
        let mut before = std::mem::replace(&mut self.seen, new_map());
        if elapsed_ns >= SUSPENDED_NS {
            before.clear();
        }
        let mut quiet_ns = u64::MAX;
        for communicator in &mut open {
            let calls = communicator.collectives + communicator.sends + communicator.receives;
            let unchanged = before.get(&communicator.id).filter(|it| it.0 == calls);
            let since_ns = unchanged.map_or(now_ns, |it| it.1);
            self.seen.insert(communicator.id, (calls, since_ns));
            communicator.quiet_ns = now_ns - since_ns;
            quiet_ns = quiet_ns.min(communicator.quiet_ns);
        }
        let asleep_ns = self.asleep_ns(now_ns, elapsed_ns).min(quiet_ns);
        let is_heard = transport::listening();
        if quiet_ns < FIRST_SNAPSHOT_NS || !is_heard {
            self.next_snapshot_ns = 0;
        } else if now_ns >= self.next_snapshot_ns {
            self.next_snapshot_ns = now_ns + (quiet_ns / 2).min(LONGEST_SNAPSHOT_GAP_NS);
            stacks::send_snapshot(threads.into_iter().flatten());
        }
        if is_heard {
            let mut batch = Batch::new();
            for it in open {
                batch.add(|batch| batch.event(&Communicator { asleep_ns, ..it }, b""));
            }
            batch.send();
        }
        Some(())
    }

    /// For how long the program has used next to no CPU time. This thread's own is left out.
    fn asleep_ns(&mut self, now_ns: u64, elapsed_ns: u64) -> u64 {
        let cpu_ns = clock::process_cpu().saturating_sub(clock::thread_cpu());
        let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut self.cpu_ns, cpu_ns));
        self.excess_cpu_ns =
            (self.excess_cpu_ns + used_ns).saturating_sub(elapsed_ns / ASLEEP_SHARE);
        if self.excess_cpu_ns > ASLEEP_BURST_NS {
            (self.excess_cpu_ns, self.awake_ns) = (0, now_ns);
        }
        now_ns - self.awake_ns
    }
}
