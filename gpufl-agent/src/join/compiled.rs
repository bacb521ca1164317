//! The model's frames that a compiler gave for its generated code.

use std::collections::BTreeMap;

use gpufl_store::{Frame, FrameKind, Stack};

/// Reads frames from lines of `FILE:LINE[FUNCTION]`. XLA puts dashes before each, may add a column and
/// an operation, and escapes angle brackets.
pub fn frames(text: &str) -> Stack {
    let frame = |line: &str| {
        let line = line.replace("&lt;", "<").replace("&gt;", ">");
        let line = line.trim_start_matches('-').trim_start();
        // A file's name can hold colons too, so each is tried.
        line.match_indices(':').find_map(|(at, _)| {
            let (numbers, rest) = line[at + 1..].split_once('[')?;
            let mut numbers = numbers.split(':').map(str::parse::<u32>);
            let number = numbers
                .next()?
                .ok()
                .filter(|_| numbers.all(|it| it.is_ok()))?;
            Some(Frame {
                file: Some(line[..at].into()),
                line: Some(number),
                ..Frame::new(FrameKind::Python, rest.split_once(']')?.0)
            })
        })
    };
    Stack::new(Vec::from_iter(text.lines().filter_map(frame)))
}

/// The frames for each run of lines in one of `torch.compile`'s files, by the run's first line.
pub struct LineMap(BTreeMap<u32, Box<str>>);

impl LineMap {
    /// Reads what [`gpufl_stacks::python::line_map`] gave, and also returns the file's name.
    pub fn parse(text: &str) -> (&str, Self) {
        let mut parts = text.split('\0');
        let name = parts.next().unwrap_or_default();
        let runs = parts.filter_map(|run| {
            let (line, frames) = run.split_once('\n').unwrap_or((run, ""));
            Some((line.parse().ok()?, frames.into()))
        });
        (name, Self(runs.collect()))
    }

    pub fn at(&self, line: u32) -> Option<Stack> {
        Some(frames(self.0.range(..=line).next_back()?.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_in_each_compilers_form() {
        let text =
            "/a:b/x.py:1[&lt;module&gt;]\n-- /x.py:7:4[Net.f] transpose[permutation=(1, 0)]\nno";
        let read = frames(text);
        let read = read.frames().iter();
        let read = read.map(|it| (it.file.as_deref().unwrap(), it.line.unwrap(), &*it.function));
        assert_eq!(
            Vec::from_iter(read),
            [("/a:b/x.py", 1, "<module>"), ("/x.py", 7, "Net.f")]
        );
    }
}
