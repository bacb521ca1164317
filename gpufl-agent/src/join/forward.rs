//! Where PyTorch's recent autograd nodes were made, so that backward work can stand under its
//! forward line. [`gpufl_abi::call::Autograd`] describes their ids.

use std::collections::{BTreeMap, VecDeque};

use gpufl_store::{Frame, Stack};

/// Enough for the micro-batches that a pipeline keeps in flight.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 96;
/// How many nodes in a row may launch nothing, as views do. A longer run means that calls were missed.
const MAX_SILENT: u32 = 64;
/// The operators that make a node and never launch.
const VIEWS: &str = "Alias AsStrided Diagonal Expand Permute ReshapeAlias Select Slice Split SplitWithSizes \
                     Squeeze T Transpose Unbind Unfold UnsafeView Unsqueeze View";

struct Entry {
    stack: Stack,
    window: u32,
}

#[derive(Default)]
pub struct Forward {
    /// The first call after each node was made, by the node's id.
    calls: BTreeMap<u32, Entry>,
    /// Those ids and their bytes, oldest first.
    order: VecDeque<(u32, usize)>,
    bytes: usize,
}

impl Forward {
    /// `own_bytes` is the size of a stack that was built for this call.
    pub fn add(&mut self, node: u32, stack: Stack, window: u32, own_bytes: u32) {
        self.calls.insert(node, Entry { stack, window });
        let bytes = ENTRY_BYTES + own_bytes as usize;
        self.order.push_back((node, bytes));
        self.bytes += bytes;
        while self.bytes > MAX_BYTES
            && let Some((oldest, bytes)) = self.order.pop_front()
        {
            self.calls.remove(&oldest);
            self.bytes -= bytes;
        }
    }

    /// The calls before and after `node` was made. Ids come round again, so only those of the same window count.
    pub fn around(&self, node: u32, window: u32) -> Option<Around<'_>> {
        let in_window = |(_, entry): &(&u32, &Entry)| entry.window == window;
        let mut earlier = self.calls.range(node.checked_sub(MAX_SILENT)?..node);
        let mut later = self.calls.range(node..=node.checked_add(MAX_SILENT)?);
        let (&newest, later) = later.next().filter(in_window)?;
        Some(Around {
            earlier: earlier.next_back().filter(in_window).map(|it| &it.1.stack),
            later: &later.stack,
            is_newest: newest == node,
        })
    }
}

/// The stacks of the calls on either side of a node's making.
pub struct Around<'a> {
    pub earlier: Option<&'a Stack>,
    pub later: &'a Stack,
    /// Whether no other node was made before the later call.
    pub is_newest: bool,
}

impl Around<'_> {
    /// The frames that were running as the node was made. `backward` is a stack that evaluates it.
    pub fn frames(&self, backward: &[Frame]) -> Vec<Frame> {
        if self.is_newest && !backward.iter().any(is_view) {
            return self.later.frames().to_vec();
        }
        // Its operator launched nothing, so only the frames that both calls share are certain.
        let earlier = self.earlier.map_or(&[][..], Stack::frames);
        let mut shared = Vec::new();
        for (earlier, later) in earlier.iter().zip(self.later.frames()) {
            if (&earlier.function, &earlier.file) == (&later.function, &later.file) {
                let line = later.line.filter(|_| earlier == later);
                shared.push(Frame {
                    line,
                    ..later.clone()
                });
            }
            if earlier != later {
                break;
            }
        }
        shared
    }
}

fn is_view(frame: &Frame) -> bool {
    let node = frame.function.strip_prefix("torch::autograd::generated::");
    let operator = node.and_then(|node| node.split_once("Backward"));
    operator.is_some_and(|(operator, _)| VIEWS.split(' ').any(|view| view == operator))
}

#[cfg(test)]
mod tests {
    use gpufl_store::FrameKind;

    use super::*;

    #[test]
    fn only_a_node_whose_operator_launched_has_that_launchs_line() {
        let at = |line| Frame {
            line,
            ..Frame::new(FrameKind::Python, "step")
        };
        let mut forward = Forward::default();
        for (node, line) in [(100, 1), (102, 2)] {
            forward.add(node, Stack::new([at(Some(line))]), 7, 0);
        }
        let frames = |node, name| {
            let name = format!("torch::autograd::generated::{name}Backward0::apply");
            Some(
                forward
                    .around(node, 7)?
                    .frames(&[Frame::new(FrameKind::Native, name)]),
            )
        };
        assert_eq!(frames(102, "Mm"), Some(vec![at(Some(2))]));
        assert_eq!(frames(102, "Select"), Some(vec![at(None)]));
        assert_eq!(frames(101, "Mm"), Some(vec![at(None)]));
        assert!(frames(103, "Mm").is_none() && forward.around(102, 8).is_none());
    }
}
