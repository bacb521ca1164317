//! Reads the names of models from their processes. That can take as long as tracking, and block on a job,
//! so it is a stage of its own. While the tracker waits it teaches no stack, and each launch brings a copy.

mod modules;

use foldhash::HashMap;
use gpufl_abi::ring::Event;

use self::modules::Modules;
use crate::clock;
use crate::step::{Item, Memory, ProcessKey, Step};

/// What the tracker must know about one generation of a process.
pub struct Feedback {
    pub pid: u32,
    pub generation: u32,
    /// The memory that the generation has gained.
    pub bytes: usize,
    /// Whether its model was replaced, so that only a new generation would have names.
    pub is_outdated: bool,
}

#[derive(Default)]
pub struct Inspector {
    processes: HashMap<ProcessKey, Modules>,
}

impl Inspector {
    /// Puts names in the place of the step's modules, and flags the events for which they may not hold.
    pub fn inspect(&mut self, step: &mut Step) -> Vec<Feedback> {
        let (now, memories) = (clock::now(), std::mem::take(&mut step.memories));
        let gained = self.describe(step, &memories, now);
        let mut events = HashMap::<_, Vec<&mut Event>>::default();
        for (key, item) in &mut step.items {
            match item {
                Item::Event { event, .. } if event.python != 0 => {
                    events.entry(*key).or_default().push(event);
                }
                Item::Ended { .. } => _ = self.processes.remove(key),
                _ => {}
            }
        }
        let feedback = memories.into_iter().filter_map(|(key, memory)| {
            let modules = self.processes.get_mut(&key)?;
            let events = events.remove(&key).filter(|_| memory.is_live);
            Some(Feedback {
                pid: memory.pid,
                generation: memory.generation,
                bytes: gained.get(&key).copied().unwrap_or(0),
                is_outdated: events.is_some_and(|events| modules.check(memory, events, now)),
            })
        });
        Vec::from_iter(feedback.filter(|it| it.bytes != 0 || it.is_outdated))
    }

    /// Gives how many bytes this stage and `join` will keep, for each process.
    fn describe(
        &mut self,
        step: &mut Step,
        memories: &HashMap<ProcessKey, Memory>,
        now: u64,
    ) -> HashMap<ProcessKey, usize> {
        let mut gained = HashMap::default();
        if !step.items.iter().any(|(_, item)| item.has_modules()) {
            return gained;
        }
        for (key, item) in std::mem::take(&mut step.items) {
            let (Item::Blob(blob, bytes), true) = (&item, item.has_modules()) else {
                step.items.push((key, item));
                continue;
            };
            let modules = self.processes.entry(key).or_default();
            let describe = |memory: &Memory| modules.describe(memory.clone(), blob, bytes, now);
            let (texts, kept) = memories.get(&key).and_then(describe).unwrap_or_default();
            let gained = gained.entry(key).or_default();
            *gained += kept;
            for (content, text) in texts {
                let mut blob = *blob;
                blob.header.content = content as u32;
                let item = Item::Blob(blob, text.into_bytes().into());
                *gained += item.bytes();
                step.items.push((key, item));
            }
        }
        gained
    }
}
