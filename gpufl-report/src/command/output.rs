//! Where results go.

use std::env;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::Serialize;
use terminal_size::{Width, terminal_size_of};

use crate::Error;
use crate::render::text::Screen;

const COLUMNS_WITHOUT_TERMINAL: usize = 120;
const LEAST_COLUMNS: usize = 40;
/// The ends of file names, and the formats that they stand for.
const SUFFIXES: [(&str, &str); 14] = [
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
];

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Output {
    /// Write to this file, not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// What `stream` can show. `COLUMNS` and `NO_COLOR` overrule it.
pub fn screen_of(stream: Option<impl AsFd + IsTerminal>) -> Screen {
    let terminal = stream.filter(IsTerminal::is_terminal);
    let asked = env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
    let measured = || {
        terminal
            .as_ref()
            .and_then(terminal_size_of)
            .map(|(Width(width), _)| width)
    };
    let columns = asked
        .or_else(measured)
        .map_or(COLUMNS_WITHOUT_TERMINAL, usize::from);
    let plain = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || env::var("TERM").is_ok_and(|term| term == "dumb");
    Screen {
        columns: columns.max(LEAST_COLUMNS),
        styled: terminal.is_some() && !plain,
    }
}

impl Output {
    pub const STDOUT: Self = Self { output: None };

    pub fn screen(&self) -> Screen {
        screen_of(self.output.is_none().then(io::stdout))
    }

    /// The format that was `asked` for, or else the one that the file's name stands for.
    pub fn format<F: ValueEnum>(&self, asked: Option<F>) -> Result<Option<F>, Error> {
        let Some(path) = self.output.as_ref().filter(|_| asked.is_none()) else {
            return Ok(asked);
        };
        let name = path.to_string_lossy().to_lowercase();
        let known = SUFFIXES.iter().find(|(suffix, _)| name.ends_with(suffix));
        let parse = |(suffix, format): &(&str, &str)| {
            F::from_str(format, false).map_err(|_| {
                Error::Usage(format!(
                    "{suffix} stands for {format}, which this command does not write: choose another name, or add --format"
                ))
            })
        };
        known.map(parse).transpose()
    }

    /// Refuses to send a binary `format` to a terminal.
    pub fn check_binary(&self, format: &str, example: &str) -> Result<(), Error> {
        if self.output.is_none() && io::stdout().is_terminal() {
            return Err(Error::Usage(format!(
                "{format} is a binary format: add `-o {example}`, or redirect stdout"
            )));
        }
        Ok(())
    }

    /// Calls `write` with the output. A reader that has seen enough and closed its pipe is no error.
    pub fn write(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut out = BufWriter::new(Lazy {
            path: self.output.as_ref(),
            open: None,
        });
        let result = write(&mut out).and_then(|()| Ok(out.flush()?));
        match (result, &self.output) {
            (Err(Error::Output(_)), _) if out.get_ref().is_closed() => Ok(()),
            (Err(Error::Output(cause)), Some(path)) => Err(Error::OutputFile {
                path: path.clone(),
                cause,
            }),
            (result, _) => result,
        }
    }

    pub fn write_text(&self, text: &str) -> Result<(), Error> {
        self.write(|out| Ok(out.write_all(text.as_bytes())?))
    }

    pub fn write_json(&self, value: &impl Serialize) -> Result<(), Error> {
        let text = serde_json::to_string_pretty(value).map_err(io::Error::from)?;
        self.write_text(&(crate::words::escape::json(&text) + "\n"))
    }
}

/// Opens at the first write, so that a command that fails early leaves an existing file alone.
struct Lazy<'a> {
    path: Option<&'a PathBuf>,
    /// The stream, and whether its reader has closed it.
    open: Option<(Box<dyn Write>, bool)>,
}

impl Lazy<'_> {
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

impl Write for Lazy<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with(|stream| stream.flush())
    }
}
