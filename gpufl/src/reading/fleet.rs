//! `gpufl fleet`.

use std::path::PathBuf;
use std::process::ExitCode;

use gpufl_query::fleet::Order;
use gpufl_report::fleet::{self, Format};

use super::flags::{Choices, Scope, one_of};
use super::output::{Output, flatten};

const EXAMPLES: &str = "\
Examples:
  gpufl fleet s3://profiles/gpufl --since 1d
  gpufl fleet /srv/fleet --since 7d --group-by namespace --sort used
  gpufl fleet /srv/fleet --match job_id=12345 --group-by host";

const FORMATS: Choices<Format> = &[
    ("text", Format::Text, ""),
    ("markdown", Format::Markdown, ""),
    ("json", Format::Json, ""),
];

const ORDERS: Choices<Order> = &[
    (
        "wasted",
        Order::Wasted,
        "The time in which the GPU was idle",
    ),
    ("used", Order::Used, "The time in which it was busy"),
];

/// Rank the jobs and source lines of many hosts by GPU-hours used and wasted. It needs DuckDB
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
#[command(mut_arg("kernel", |arg| arg.hide(true)), mut_arg("range", |arg| arg.hide(true)))]
#[command(mut_arg("group_by", |arg| arg.help("Rank by the values of these labels [default: job_id, else service_name]")))]
pub struct Fleet {
    /// Stores or s3:// URLs, read as one
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// What to rank by
    #[arg(long, value_parser = one_of(ORDERS), default_value = "wasted", value_name = "TIME")]
    sort: Order,
    /// What to write [default: by the name after -o, else text]
    #[arg(long, value_parser = one_of(FORMATS))]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
    /// Rows in each table [default: 10, or all in JSON]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top: Option<u32>,
    /// DuckDB's command, or a Python that has its module [default: the first that is found]
    #[arg(long, value_name = "PROGRAM", env = "GPUFL_DUCKDB")]
    duckdb: Option<PathBuf>,
    #[command(flatten)]
    scope: Scope,
}

impl Fleet {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let format = self.output.format(self.format, FORMATS)?;
        let (store, selection) = (self.scope.stores.open(&self.dirs)?, self.scope.selection());
        let (group_by, duckdb) = (&self.scope.group_by, self.duckdb.as_deref());
        let (sort, scratch) = (self.sort, self.scope.stores.scratch()?);
        let ranking =
            gpufl_query::fleet::Fleet::read(&store, &selection, group_by, sort, duckdb, scratch)?;
        let text = fleet::render(
            ranking,
            &Vec::from_iter(store.locations().map(|it| it.to_string_lossy())).join(", "),
            format.unwrap_or(Format::Text),
            self.top.map(|rows| rows as usize),
            self.output.screen(),
        );
        self.output.write_text(&text.map_err(flatten)?)?;
        Ok(ExitCode::SUCCESS)
    }
}
