//! Finds the source files that a recording names, in the folder that the user has named.
//!
//! A recording can name any path, and pages get shared. So a path only serves to choose among the
//! source files under that folder, and nothing outside it is opened.

use std::cmp::Reverse;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use foldhash::HashMap;
use gpufl_query::frames::SourceLine;
use gpufl_query::group_by;
use serde::Serialize;

use crate::escape::plain;

/// Other files, such as `.env`, may hold secrets.
const EXTENSIONS: [&str; 21] = [
    "py", "pyx", "c", "cc", "cpp", "cxx", "cu", "cuh", "h", "hh", "hpp", "hxx", "inl", "rs", "go",
    "jl", "f", "f90", "cuf", "zig", "mojo",
];
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_BYTES: u64 = 8 << 20;
/// A process's start is known only to about this.
const CLOCK_ERROR: Duration = Duration::from_secs(1);
/// A function that is being entered is at the line of its first decorator.
const MAX_DECORATOR_LINES: usize = 12;

/// The folder that `--source` names.
pub struct SourceFolder(PathBuf);

#[derive(Serialize)]
pub struct SourceFile {
    /// As the recording has it.
    path: String,
    /// Below the folder. It is `None` if no file is shown.
    found: Option<String>,
    lines: Vec<String>,
    /// Why it is not shown, or why it may not be what ran.
    warning: Option<&'static str>,
}

impl SourceFolder {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let root = dir.canonicalize()?;
        if !root.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        Ok(Self(root))
    }

    /// The files of `places`, in a run that `began` then.
    pub fn read<'a>(
        &self,
        places: impl Iterator<Item = &'a SourceLine>,
        began: Option<i64>,
    ) -> Vec<SourceFile> {
        let files = group_by(places.filter_map(|it| Some((it.file.as_deref()?, it))));
        let mut matches = Vec::from_iter(files.keys().map(|path| (*path, self.find(path))));
        // `a/utils.py` and `b/utils.py` are not both the `utils.py` that is here.
        matches.sort_by_key(|(_, found)| Reverse(found.as_ref().map(|(depth, _)| *depth)));
        let mut best = HashMap::default();
        let mut room = MAX_BYTES;
        let file = |(path, found): (&str, Option<(usize, PathBuf)>)| {
            let found =
                found.filter(|(depth, it)| best.entry(it.clone()).or_insert(*depth) == depth);
            let shown = found
                .ok_or("No such source file is under the folder that --source named.")
                .and_then(|(_, file)| self.show(path, &file, &files[path], began, &mut room));
            shown.unwrap_or_else(|why| SourceFile {
                path: plain(path).into(),
                found: None,
                lines: Vec::new(),
                warning: Some(why),
            })
        };
        matches.into_iter().map(file).collect()
    }

    /// The source file under the folder that shares the longest end with `path`, and how many parts
    /// that end has. The program may have run from another folder, or on another machine.
    fn find(&self, path: &str) -> Option<(usize, PathBuf)> {
        let parts = Path::new(path).components().rev();
        let parts = parts.take_while(|part| matches!(part, Component::Normal(_)));
        let parts = Vec::from_iter(parts);
        // An installed `torch/utils.py` is not the user's `utils.py`.
        let installed = path.rsplit_once("-packages/");
        let least = installed.map_or(1, |(_, rest)| rest.split('/').count());
        let mut ends = (least..=parts.len()).rev().map(|depth| {
            let end = PathBuf::from_iter(parts[..depth].iter().rev());
            (depth, self.0.join(end))
        });
        let source = |(depth, file): (usize, PathBuf)| {
            let file = file.canonicalize().ok()?;
            let extension = file.extension()?.to_str()?.to_lowercase();
            let is_source = EXTENSIONS.contains(&extension.as_str()) && file.is_file();
            (is_source && file.starts_with(&self.0)).then_some((depth, file))
        };
        match Path::new(path).starts_with(&self.0) {
            true => source((usize::MAX, path.into())),
            false => ends.find_map(source),
        }
    }

    fn show(
        &self,
        path: &str,
        file: &Path,
        places: &[&SourceLine],
        began: Option<i64>,
        room: &mut u64,
    ) -> Result<SourceFile, &'static str> {
        const UNREADABLE: &str = "This file could not be read.";
        let metadata = fs::metadata(file).map_err(|_| UNREADABLE)?;
        if metadata.len() > MAX_FILE_BYTES.min(*room) {
            return Err("This file is left out, to keep the page small.");
        }
        *room -= metadata.len();
        let bytes = fs::read(file).map_err(|_| UNREADABLE)?;
        let text = String::from_utf8_lossy(&bytes).replace('\t', "    ");
        let lines = Vec::from_iter(text.lines().map(|line| plain(line).into_owned()));

        let began = began.map(|ns| UNIX_EPOCH + Duration::from_nanos(ns.max(0) as u64));
        let times = metadata.modified().ok().zip(began);
        let warning = if !places.iter().all(|place| fits(place, &lines)) {
            Some("This file has changed since the run: some recorded lines do not fit it.")
        } else if times.is_some_and(|(modified, began)| modified > began + CLOCK_ERROR) {
            Some("This file was written after the run began, so it may have changed.")
        } else {
            None
        };
        let found = file.strip_prefix(&self.0).unwrap_or(file).to_string_lossy();
        Ok(SourceFile {
            path: plain(path).into(),
            found: Some(plain(&found).into()),
            lines,
            warning,
        })
    }
}

/// Whether the recorded line can be in this text. In Python it must hold code, and come after the
/// start of its function.
fn fits(place: &SourceLine, lines: &[String]) -> bool {
    let Some(at) = place.line.and_then(|line| (line as usize).checked_sub(1)) else {
        return true;
    };
    let Some(code) = lines.get(at).map(|line| line.trim()) else {
        return false;
    };
    if !place.file.as_deref().is_some_and(|it| it.ends_with(".py")) {
        return true;
    }
    let name = place.function.rsplit('.').next().unwrap_or_default();
    let starts = ["def", "class"].map(|word| format!("{word} {name}"));
    let mut before = lines.iter().take(at + MAX_DECORATOR_LINES);
    // `torch.compile` makes such functions from the rest of one of the user's.
    let is_unwritten = name.starts_with('<') || name.starts_with("torch_dynamo_resume_in_");
    let is_defined =
        is_unwritten || before.any(|line| starts.iter().any(|start| line.contains(start)));
    is_defined && !code.is_empty() && !code.starts_with('#')
}
