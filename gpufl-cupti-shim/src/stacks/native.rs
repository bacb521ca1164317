//! Matches a thread's native stack against the patterns that agents have taught.
//!
//! Two stacks read the same slots up to the first value that differs, so the patterns form a trie.
//! It is laid out in one array, in which a pattern's own checks follow each other.

use gpufl_abi::call::Registers;
use gpufl_abi::maps::SLOT_FRAME_POINTER;
use gpufl_abi::recognition::Pattern;

use crate::thread::ThreadStack;

/// Past this many nodes, which take 4 MiB, new stacks stay on the probe.
const MAX_NODES: usize = 1 << 18;

/// What a node compares, unless it ends a pattern.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
enum Test {
    Value = 0,
    /// A value less the stack pointer.
    StackAddress = 1,
    InstructionPointer,
    End,
}

/// If its test passes, the next node in the array follows.
#[derive(Clone, Copy)]
struct Node {
    expected: u64,
    slot: u32,
    /// The node to try if the test fails, or zero. Three bytes keep a node at sixteen.
    other: [u8; 3],
    test: Test,
}

const _: () = assert!(size_of::<Node>() == 16 && MAX_NODES < 1 << 24);

impl Node {
    fn new(test: Test, slot: u32, expected: u64) -> Self {
        Self {
            expected,
            slot,
            other: [0; 3],
            test,
        }
    }

    fn other(&self) -> Option<usize> {
        let [low, middle, high] = self.other;
        Some(u32::from_le_bytes([low, middle, high, 0]) as usize).filter(|&index| index != 0)
    }
}

/// A pattern that a stack matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// Its checksum, which covers its epoch too.
    pub id: u64,
    pub has_python: bool,
    /// [`Pattern::known`].
    pub known: [u32; 2],
}

pub struct Patterns {
    nodes: Vec<Node>,
    /// By the `slot` of the node that ends each pattern.
    found: Vec<Found>,
}

impl Patterns {
    pub const fn new() -> Self {
        Self {
            nodes: Vec::new(),
            found: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn insert(&mut self, pattern: &Pattern) {
        let checks = pattern.checks.iter().take(pattern.count as usize);
        let checks = checks.map(|check| match check.relative {
            0 => Node::new(Test::Value, check.slot, check.expected),
            _ => Node::new(Test::StackAddress, check.slot, check.expected),
        });
        let found = Found {
            id: pattern.checksum,
            has_python: pattern.python.style != 0,
            known: pattern.known,
        };
        let end = Node::new(Test::End, self.found.len() as u32, 0);
        let mut rest = std::iter::once(Node::new(Test::InstructionPointer, 0, pattern.ip))
            .chain(checks)
            .chain([end])
            .peekable();
        if self.nodes.len() + pattern.checks.len() + 2 > MAX_NODES {
            return;
        }
        let (mut index, end) = (0, self.nodes.len());
        while let Some((node, new)) = self.nodes.get_mut(index).zip(rest.peek()) {
            // Another agent may have taught the same stack, with no id.
            if (node.test, new.test) == (Test::End, Test::End) {
                let known = &mut self.found[node.slot as usize].known;
                return *known = pattern.known.max(*known);
            }
            // One is cut short where the other goes on, so neither could be told from the other.
            if (node.test, node.slot) != (new.test, new.slot) {
                return;
            }
            if node.expected == new.expected {
                rest.next();
                index += 1;
            } else if let Some(other) = node.other() {
                index = other;
            } else {
                node.other.copy_from_slice(&end.to_le_bytes()[..3]);
                break;
            }
        }
        self.nodes.extend(rest);
        self.found.push(found);
    }

    /// `registers` must be those of a frame that is still on the calling thread's `stack`.
    #[inline(always)]
    pub fn find(&self, registers: &Registers, stack: ThreadStack) -> Option<Found> {
        let room = stack.room_above(registers.sp)?;
        let read = |slot: u32| match slot {
            SLOT_FRAME_POINTER => Some(registers.fp),
            // SAFETY: the slot lies between a live frame and the top of this thread's stack.
            _ => (u64::from(slot) + 8 <= room).then(|| unsafe {
                std::ptr::with_exposed_provenance::<u64>((registers.sp + u64::from(slot)) as usize)
                    .read_unaligned()
            }),
        };
        let (mut index, mask) = (0, gpufl_abi::address_mask());
        loop {
            let node = self.nodes.get(index)?;
            // Other code runs between launches, so the processor could not predict a branch between
            // the two common tests.
            let value = if node.test <= Test::StackAddress {
                (read(node.slot)? & mask).wrapping_sub(registers.sp * node.test as u64)
            } else if node.test == Test::End {
                return self.found.get(node.slot as usize).copied();
            } else {
                registers.ip
            };
            index = match value == node.expected {
                true => index + 1,
                false => node.other()?,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use gpufl_abi::recognition::Check;

    use super::*;

    /// A stack of return addresses, of which zero is the last.
    fn pattern(ip: u64, stack: &[u64]) -> Pattern {
        let mut pattern = Pattern {
            ip,
            count: stack.len() as u64,
            ..Pattern::default()
        };
        for ((check, &expected), slot) in pattern.checks.iter_mut().zip(stack).zip(0..) {
            *check = Check {
                expected,
                slot: 8 * slot,
                relative: 0,
            };
        }
        pattern.checksum = pattern.digest();
        pattern
    }

    fn find(patterns: &Patterns, ip: u64, stack: &[u64]) -> Option<u64> {
        let memory = stack.as_ptr_range();
        let [low, high] = [memory.start, memory.end].map(|at| at.expose_provenance() as u64);
        let registers = Registers { ip, sp: low, fp: 0 };
        Some(patterns.find(&registers, ThreadStack { low, high })?.id)
    }

    #[test]
    fn each_stack_is_found_once_taught_and_never_taken_for_another() {
        let digits = |number: u64| (0..4).map(move |place| number / 4u64.pow(place) % 4);
        let stack = |number| Vec::from_iter(digits(number).take_while(|&it| it != 0).chain([0]));
        let (mut patterns, mut ids) = (Patterns::new(), std::collections::BTreeMap::new());
        for number in (0..512).map(|step| step * 149 % 512) {
            let (ip, stack) = (number / 256, stack(number));
            let known = ids.get(&(ip, stack.clone())).copied();
            assert_eq!(find(&patterns, ip, &stack), known);
            patterns.insert(&pattern(ip, &stack));
            let id = find(&patterns, ip, &stack).unwrap();
            assert!(known.map_or(ids.values().all(|&other| other != id), |it| it == id));
            ids.insert((ip, stack), id);
        }
        assert_eq!(ids.len(), 2 * (1 + 3 + 9 + 27 + 81));
    }

    #[test]
    fn nothing_is_read_outside_the_threads_stack() {
        let mut patterns = Patterns::new();
        patterns.insert(&pattern(1, &[5, 6, 0]));
        assert!(find(&patterns, 1, &[5, 6, 0]).is_some());
        assert_eq!(find(&patterns, 1, &[5, 6, 0][..2]), None);
        let on_a_fiber = Registers {
            ip: 1,
            sp: 4096,
            fp: 0,
        };
        assert_eq!(patterns.find(&on_a_fiber, crate::thread::stack()), None);
    }

    #[test]
    fn a_pattern_that_is_cut_short_does_not_stand_for_a_longer_one() {
        let mut patterns = Patterns::new();
        patterns.insert(&pattern(1, &[5, 6, 0]));
        patterns.insert(&pattern(1, &[5]));
        assert_eq!(find(&patterns, 1, &[5, 7, 0]), None);
    }
}
