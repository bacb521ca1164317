//! Where results go.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::anyhow;
use gpufl_query::Error::Usage;
use gpufl_report::{Error, Screen};

use super::flags::{Choices, choose};
use crate::logging;

/// The ends of file names, and the formats that they stand for.
const SUFFIXES: [(&str, &str); 15] = [
    (".html", "html"),
    (".htm", "html"),
    (".md", "markdown"),
    (".markdown", "markdown"),
    (".json", "json"),
    (".svg", "flamegraph"),
    (".folded", "folded"),
    (".pb.gz", "pprof"),
    (".pprof", "pprof"),
    (".pprof.gz", "pprof"),
    (".pftrace", "perfetto"),
    (".perfetto-trace", "perfetto"),
    (".ndjson", "ndjson"),
    (".jsonl", "ndjson"),
    (".arrows", "arrow"),
];

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Output {
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    pub const STDOUT: Self = Self { output: None };

    /// `-` stands for stdout, as in other tools.
    fn path(&self) -> Option<&PathBuf> {
        self.output.as_ref().filter(|path| path.as_os_str() != "-")
    }

    pub fn screen(&self) -> Screen {
        Screen::of(self.path().is_none().then(io::stdout))
    }

    /// The format that was `asked` for, or else the one that the file's name stands for.
    pub fn format<F: Copy>(
        &self,
        asked: Option<F>,
        formats: Choices<F>,
    ) -> Result<Option<F>, gpufl_query::Error> {
        let Some(path) = self.path().filter(|_| asked.is_none()) else {
            return Ok(asked);
        };
        let name = path.to_string_lossy().to_lowercase();
        let known = SUFFIXES.iter().find(|(suffix, _)| name.ends_with(suffix));
        let parse = |(suffix, format): &(&str, &str)| {
            choose(formats, format).ok_or_else(|| {
                Usage(format!(
                    "{suffix} stands for {format}, which this command does not write: choose another name, or add --format"
                ))
            })
        };
        known.map(parse).transpose()
    }

    /// Refuses to send a binary `format` to a terminal.
    pub fn check_binary(&self, format: &str, example: &str) -> Result<(), gpufl_query::Error> {
        if self.path().is_none() && io::stdout().is_terminal() {
            return Err(Usage(format!(
                "{format} is a binary format: add `-o {example}`, or redirect stdout"
            )));
        }
        Ok(())
    }

    /// Calls `write` with the output. It is no error if the reader closes the pipe, as `head` does.
    pub fn write(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
    ) -> anyhow::Result<()> {
        let mut out = BufWriter::new(LazyWriter {
            path: self.path(),
            open: None,
        });
        let result = write(&mut out).and_then(|()| Ok(out.flush()?));
        match (result, self.path()) {
            (Err(Error::Output(_)), _) if out.get_ref().is_closed() => Ok(()),
            (Err(Error::Output(cause)), Some(path)) => {
                Err(anyhow!("cannot write {}: {cause}", path.display()))
            }
            (result, _) => result.map_err(flatten),
        }
    }

    pub fn write_text(&self, text: &str) -> anyhow::Result<()> {
        self.write(|out| Ok(out.write_all(text.as_bytes())?))
    }
}

/// Takes the query's error out of a rendering's, so that the exit status can depend on it.
pub fn flatten(error: Error) -> anyhow::Error {
    match error {
        Error::Query(error) => error.into(),
        error => error.into(),
    }
}

/// Prints one line to stderr.
pub fn warn(message: &str) {
    logging::say(&gpufl_report::plain(message));
}

/// Opens at the first write, so that a command that fails early leaves an existing file alone.
struct LazyWriter<'a> {
    path: Option<&'a PathBuf>,
    /// The stream, and whether its reader has closed it.
    open: Option<(Box<dyn Write>, bool)>,
}

impl LazyWriter<'_> {
    fn is_closed(&self) -> bool {
        self.open.as_ref().is_some_and(|(_, closed)| *closed)
    }

    fn with<T>(&mut self, act: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> io::Result<T> {
        let (stream, closed) = match (&mut self.open, self.path) {
            (Some(open), _) => open,
            (unopened, Some(path)) => unopened.insert((Box::new(File::create(path)?), false)),
            (unopened, None) => unopened.insert((Box::new(io::stdout()), false)),
        };
        act(stream).inspect_err(|error| *closed = error.kind() == ErrorKind::BrokenPipe)
    }
}

impl Write for LazyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with(|stream| stream.flush())
    }
}
