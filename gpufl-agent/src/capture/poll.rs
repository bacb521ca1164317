//! How long a record may lie in a ring, unless the backlog is full.

use gpufl_abi::ring::Content;
use gpufl_stacks::python::BRIEF_NS;

use super::round::{Record, Records};

const USUAL_MS: u16 = 50;
/// After a new stack with modules. Its model may soon give way to one at the same addresses, and the
/// names must be checked before a third has come.
const WATCHFUL_MS: u16 = 2;

#[derive(Default)]
pub struct Poll {
    watchful_until: u64,
}

impl Poll {
    pub fn note(&mut self, calls: &Records, now: u64) {
        let modules = Content::Modules as u32;
        if (calls.iter())
            .any(|it| matches!(it, Record::Blob(it, _) if it.header.content == modules))
        {
            self.watchful_until = now + BRIEF_NS;
        }
    }

    pub fn timeout_ms(&self, now: u64) -> u16 {
        match now < self.watchful_until {
            true => WATCHFUL_MS,
            false => USUAL_MS,
        }
    }
}

#[cfg(test)]
mod tests {
    use gpufl_abi::ring::Blob;

    use super::*;

    #[test]
    fn rings_are_read_often_for_as_long_as_a_new_model_may_prove_brief() {
        let timeouts = [Content::PythonStack, Content::Modules].map(|content| {
            let (mut poll, mut blob) = (Poll::default(), Blob::default());
            blob.header.content = content as u32;
            poll.note(&Records(bytemuck::bytes_of(&blob).into()), 1);
            [BRIEF_NS, BRIEF_NS + 1].map(|now| poll.timeout_ms(now))
        });
        assert_eq!(timeouts, [[50, 50], [2, 50]]);
    }
}
