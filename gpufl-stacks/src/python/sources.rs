//! Finds the lines of a compiled graph in the files that the process is running.
//!
//! Inductor's cache keeps a graph across edits of the model's file, and shares it among copies of that
//! file. The graph keeps the file names and line numbers of whichever came first. So each line is looked
//! for by its text. No source text goes any further.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// How many files are read for one graph.
const MAX_FILES: usize = 64;

/// Gives the text of a source file of the job's.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A line of the model, as it was when the graph was compiled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place<'a> {
    pub file: &'a str,
    pub line: &'a str,
    pub function: &'a str,
    pub code: &'a str,
}

/// The numbers of the lines that have each text.
type Lines = HashMap<String, Vec<usize>>;

#[derive(Default)]
pub struct Sources {
    /// For each file that the graph names, the one that the process runs in its place.
    running: HashMap<String, String>,
    lines: HashMap<String, Lines>,
}

impl Sources {
    /// `traced` are the files that the process may have compiled. A file of `places` that is not among
    /// them was a copy. It stands for the only one that has all its lines.
    pub fn find<'a>(
        places: impl Iterator<Item = &'a Place<'a>>,
        traced: &[String],
        read_file: ReadFile,
    ) -> Self {
        let mut texts = BTreeMap::<_, BTreeSet<_>>::new();
        for place in places {
            texts
                .entry(place.file)
                .or_default()
                .insert(place.code.trim());
        }
        let mut sources = Self::default();
        for (file, texts) in texts {
            let is_traced = traced.iter().any(|it| it == file);
            let candidates = traced.iter().filter(|it| match is_traced {
                true => *it == file,
                false => may_be_copies(it, file),
            });
            let mut found = Vec::new();
            for candidate in candidates {
                let Some(lines) = sources.read(candidate, read_file) else {
                    return sources;
                };
                if is_traced || texts.iter().all(|text| lines.contains_key(*text)) {
                    found.push(candidate);
                }
            }
            if let [only] = found[..] {
                sources.running.insert(file.into(), only.clone());
            }
        }
        sources
    }

    /// It is `None` once too many files were read.
    fn read(&mut self, file: &str, read_file: ReadFile) -> Option<&Lines> {
        (self.lines.len() < MAX_FILES || self.lines.contains_key(file)).then_some(())?;
        Some(self.lines.entry(file.into()).or_insert_with(|| {
            let mut lines = Lines::new();
            for (index, line) in read_file(file).unwrap_or_default().lines().enumerate() {
                lines.entry(line.trim().into()).or_default().push(index + 1);
            }
            lines
        }))
    }

    /// The frame of a place, if its text is still at its line, or has moved and is unique.
    pub fn frame(&self, place: &Place) -> Option<String> {
        let file = self.running.get(place.file)?;
        let (old, found) = (
            place.line.parse().ok()?,
            self.lines.get(file)?.get(place.code.trim())?,
        );
        let line = match found[..] {
            [only] => only,
            _ => found.binary_search(&old).map(|_| old).ok()?,
        };
        Some(format!("\n{file}:{line}[{}]", place.function).replace('\0', " "))
    }
}

/// A user's file may have been renamed. An installed one keeps its name.
fn may_be_copies(a: &str, b: &str) -> bool {
    let is_own = |file: &str| file.ends_with(".py") && !file.contains("/lib/python");
    is_own(a) && is_own(b) || a.rsplit('/').next() == b.rsplit('/').next()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frames of lines that were in `a.py`. It and `b.py` now have the same text.
    fn frames(traced: &[&str], lines: &[(&str, &str)]) -> Vec<String> {
        let read_file = |path: &str| match path {
            "other.py" => Some("x = f(x)".into()),
            _ => Some("\n  x = f(x)\ny = g(x)\ny = g(x)".into()),
        };
        let places = Vec::from_iter(lines.iter().map(|&(line, code)| Place {
            file: "a.py",
            line,
            function: "f",
            code,
        }));
        let traced = Vec::from_iter(traced.iter().map(|it| it.to_string()));
        let sources = Sources::find(places.iter(), &traced, &read_file);
        places
            .iter()
            .map(|place| sources.frame(place).unwrap_or_default().trim().into())
            .collect()
    }

    #[test]
    fn a_cached_line_follows_an_edit_or_is_dropped() {
        let lines = [
            ("1", "    x = f(x)"),
            ("4", "y = g(x)"),
            ("2", "y = g(x)"),
            ("2", "z = 1"),
        ];
        assert_eq!(
            frames(&["b.py", "a.py"], &lines),
            ["a.py:2[f]", "a.py:4[f]", "", ""]
        );
    }

    #[test]
    fn a_copys_lines_go_to_the_only_running_file_that_has_them_all() {
        let lines = [("1", "x = f(x)"), ("4", "y = g(x)")];
        assert_eq!(
            frames(&["other.py", "b.py"], &lines),
            ["b.py:2[f]", "b.py:4[f]"]
        );
        assert_eq!(frames(&["other.py"], &lines), ["", ""]);
        assert_eq!(frames(&["b.py", "c.py"], &lines), ["", ""]);
    }
}
