//! Runs SQL in the user's DuckDB, which would double the size of gpufl if it were built in.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Error;

const SCRIPT: &str = "query.sql";
/// Nothing is downloaded, and the query needs no extension that is not built in.
const SETTINGS: &str = "SET autoinstall_known_extensions = false;\n";
const PYTHON_PROGRAM: &str = "\
import duckdb, sys
try:
    duckdb.connect().execute('SET enable_progress_bar = false;' + sys.stdin.read())
except duckdb.Error as error:
    sys.exit(str(error))
";

/// DuckDB's own command, or a Python that has its module.
pub struct Engine {
    program: PathBuf,
    arguments: &'static [&'static str],
}

impl Engine {
    /// Takes `chosen`, else the first that works of the Python beside gpufl, as in a virtual
    /// environment, and of `duckdb` and `python3` on the path.
    pub fn find(chosen: Option<&Path>, folder: &Path) -> Result<Self, Error> {
        let beside = env::current_exe().map(|gpufl| gpufl.with_file_name("python3"));
        let programs = match chosen {
            // It runs in another folder. A bare name is still looked for on the path.
            Some(path) if path.components().count() > 1 => {
                vec![std::path::absolute(path).unwrap_or(path.into())]
            }
            Some(name) => vec![name.into()],
            None => Vec::from_iter(
                beside
                    .into_iter()
                    .chain(["duckdb".into(), "python3".into()]),
            ),
        };
        let mut engines = programs.into_iter().map(|program| {
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            let arguments: &[_] = match name.starts_with("python") {
                true => &["-c", PYTHON_PROGRAM],
                false => &["-batch", "-bail", "-init", "/dev/null"],
            };
            Self { program, arguments }
        });
        // Variables came with DuckDB 1.1. The file shows that the program is DuckDB at all.
        let probe = "SET VARIABLE one = 1; COPY (SELECT 1) TO 'probe.json';";
        let works = |it: &Self| it.run(folder, probe).is_ok() && folder.join("probe.json").exists();
        engines.find(works).ok_or_else(|| {
            Error::Engine(match chosen {
                Some(path) => format!(
                    "{} is neither DuckDB's command nor a Python that can import duckdb; run `pip install --upgrade duckdb`, and name that Python",
                    path.display()
                ),
                None => "this needs DuckDB, and found neither its command nor its Python module; run `pip install --upgrade duckdb`, or name one with --duckdb".into(),
            })
        })
    }

    /// Runs `sql` in `folder`, which also takes what does not fit in memory.
    pub fn run(&self, folder: &Path, sql: &str) -> Result<(), Error> {
        let run = || {
            fs::write(folder.join(SCRIPT), [SETTINGS, sql].concat())?;
            Command::new(&self.program)
                .args(self.arguments)
                .current_dir(folder)
                .stdin(File::open(folder.join(SCRIPT))?)
                .stdout(Stdio::null())
                .output()
        };
        let name = self.program.display();
        let output = run().map_err(|error| Error::Engine(format!("cannot run {name}: {error}")))?;
        if output.status.success() {
            return Ok(());
        }
        let message = String::from_utf8_lossy(&output.stderr);
        let cause = message.lines().find(|line| line.contains("Error"));
        Err(Error::Engine(format!(
            "DuckDB ({name}) failed with {}: {}. If that names a file, it is damaged: move it out of the store. Otherwise upgrade DuckDB, or select less time",
            output.status,
            cause.unwrap_or(message.trim()),
        )))
    }
}
