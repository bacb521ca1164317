//! The agent's settings. A flag overrides a variable, which overrides the config file.

mod errors;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use gpufl_agent::Budget;
use gpufl_agent::labels;
use regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::values;

/// Each key of the config file is its flag's name, with underscores.
#[derive(Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The folder to write to; it is made if it is missing
    #[arg(long, value_name = "DIR", env = "GPUFL_STORE", value_parser = folder)]
    #[serde(deserialize_with = "path")]
    pub store: Option<PathBuf>,
    /// Stop after this long
    #[arg(long, value_name = "D", env = "GPUFL_DURATION", value_parser = values::period)]
    #[serde(deserialize_with = "period")]
    pub duration: Option<Duration>,
    /// Where the shim is installed, as by `gpufl env` [default: /var/lib/gpufl-shim]
    #[arg(long, value_name = "DIR", env = "GPUFL_SHIM_DIR", value_parser = folder)]
    #[serde(deserialize_with = "path")]
    pub shim_dir: Option<PathBuf>,
    /// Serve /metrics and /healthz at PORT on loopback, or at ADDRESS:PORT
    #[arg(long, value_name = "ADDR", env = "GPUFL_LISTEN", value_parser = values::address)]
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,

    /// Follow this process and its descendants
    #[arg(
        long,
        value_name = "N",
        env = "GPUFL_PID",
        value_delimiter = ',',
        help_heading = "Selection (any of these; by default every GPU process)"
    )]
    pub pid: Vec<u32>,
    /// Follow the processes in this version 2 control group, and below it
    #[arg(
        long,
        value_name = "PATH",
        env = "GPUFL_CGROUP",
        help_heading = "Selection (any of these; by default every GPU process)"
    )]
    pub cgroup: Vec<PathBuf>,
    /// Follow the processes whose name matches
    #[arg(
        long,
        value_name = "REGEX",
        env = "GPUFL_NAME",
        help_heading = "Selection (any of these; by default every GPU process)"
    )]
    #[serde(deserialize_with = "patterns")]
    pub name: Vec<Regex>,

    /// Give new GPU containers the shim, through the container runtime's NRI socket, such as /var/run/nri/nri.sock
    #[arg(long, value_name = "PATH", env = "GPUFL_NRI_SOCKET", value_parser = folder, help_heading = "Kubernetes")]
    #[serde(deserialize_with = "path")]
    pub nri_socket: Option<PathBuf>,
    /// Leave the pods of this namespace alone; one pod opts out by the annotation gpufl/trace: "false"
    #[arg(long, value_name = "NAME", env = "GPUFL_OPT_OUT_NAMESPACE", value_delimiter = ',', value_parser = labels::parse_namespace, help_heading = "Kubernetes")]
    #[serde(deserialize_with = "namespaces")]
    pub opt_out_namespace: Vec<String>,

    /// How much tracing may slow a job down before it is traced only in windows; off keeps it exact [default: 1%]
    #[arg(long, value_name = "PERCENT", env = "GPUFL_MAX_OVERHEAD", value_parser = str::parse::<Budget>, help_heading = "What to record")]
    #[serde(deserialize_with = "budget")]
    pub max_overhead: Option<Budget>,
    /// CPU samples a second for each busy thread; 0 takes none [default: 19]
    #[arg(long, value_name = "HZ", env = "GPUFL_CPU_FREQUENCY", value_parser = values::frequency, help_heading = "What to record")]
    #[serde(deserialize_with = "frequency")]
    pub cpu_frequency: Option<u32>,
    /// Also sample the CPU time of processes that use no GPU
    #[arg(long, env = "GPUFL_ALL_PROCESSES", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL",
          value_parser = clap::builder::BoolishValueParser::new(), help_heading = "What to record")]
    pub all_processes: Option<bool>,
    /// Do not record allocations and frees
    #[arg(long, env = "GPUFL_NO_ALLOCATIONS", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL",
          value_parser = clap::builder::BoolishValueParser::new(), help_heading = "What to record")]
    pub no_allocations: Option<bool>,
    /// Sample where warps are and why they wait, for 250 ms at a time
    #[arg(long, env = "GPUFL_PC_SAMPLING", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL",
          value_parser = clap::builder::BoolishValueParser::new(), help_heading = "What to record")]
    pub pc_sampling: Option<bool>,
    /// How often to do so [default: 10s]
    #[arg(long, value_name = "D", env = "GPUFL_PC_SAMPLING_INTERVAL", value_parser = values::period, help_heading = "What to record")]
    #[serde(deserialize_with = "period")]
    pub pc_sampling_interval: Option<Duration>,
    /// How often to read the GPUs' and the host's meters; 0s never does [default: 5s]
    #[arg(long, value_name = "D", env = "GPUFL_METRICS_INTERVAL", value_parser = values::duration, help_heading = "What to record")]
    #[serde(deserialize_with = "duration")]
    pub metrics_interval: Option<Duration>,
    /// Add a label to every process
    #[arg(long, value_name = "KEY=VALUE", env = "GPUFL_LABEL", value_parser = labels::parse_pair, help_heading = "What to record")]
    #[serde(deserialize_with = "pairs")]
    pub label: Vec<(String, String)>,
    /// Add a label from each process's own environment
    #[arg(long, value_name = "KEY=VARIABLE", env = "GPUFL_LABEL_FROM_ENV", value_parser = labels::parse_variable, help_heading = "What to record")]
    #[serde(deserialize_with = "variables")]
    pub label_from_env: Vec<(String, String)>,

    /// The group that may read the store, by name or number [default: the agent's own]
    #[arg(long, env = "GPUFL_GROUP", help_heading = "Store")]
    pub group: Option<String>,
    /// The most disk for raw events [default: 10GB]
    #[arg(long, value_name = "SIZE", env = "GPUFL_RAW_MAX_SIZE", value_parser = values::size, help_heading = "Store")]
    #[serde(deserialize_with = "size")]
    pub raw_max_size: Option<u64>,
    /// How long raw events are kept [default: 2d]
    #[arg(long, value_name = "D", env = "GPUFL_RAW_MAX_AGE", value_parser = values::period, help_heading = "Store")]
    #[serde(deserialize_with = "period")]
    pub raw_max_age: Option<Duration>,
    /// The most disk for aggregates, metrics and what they refer to [default: 10GB]
    #[arg(long, value_name = "SIZE", env = "GPUFL_SUMMARY_MAX_SIZE", value_parser = values::size, help_heading = "Store")]
    #[serde(deserialize_with = "size")]
    pub summary_max_size: Option<u64>,
    /// How long those are kept [default: 90d]
    #[arg(long, value_name = "D", env = "GPUFL_SUMMARY_MAX_AGE", value_parser = values::period, help_heading = "Store")]
    #[serde(deserialize_with = "period")]
    pub summary_max_age: Option<Duration>,

    /// Only the file's. The flags for sinks are merged with them later.
    #[arg(skip)]
    pub sinks: gpufl_sinks::SinksConfig,
}

impl Settings {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes = std::fs::read(path)
            .with_context(|| format!("cannot read the config file {}", path.display()))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| anyhow!("{} is not UTF-8; save it as UTF-8", path.display()))?;
        let mut settings =
            Self::parse(&text).map_err(|error| anyhow!("{}, {error}", path.display()))?;
        let folders = [
            &mut settings.store,
            &mut settings.shim_dir,
            &mut settings.nri_socket,
        ];
        for named in folders
            .into_iter()
            .flatten()
            .chain(settings.sinks.paths_mut())
        {
            let expanded = expand_home(named).with_context(|| path.display().to_string())?;
            *named = path.parent().unwrap_or(path).join(expanded);
        }
        Ok(settings)
    }

    fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| errors::describe(text, &error))
    }

    /// These settings, with those of the file where they have none. Labels and opt-outs are merged.
    pub fn over(self, file: Self) -> Self {
        let selects = !(self.pid.is_empty() && self.cgroup.is_empty() && self.name.is_empty());
        let (pid, cgroup, name) = if selects {
            (self.pid, self.cgroup, self.name)
        } else {
            (file.pid, file.cgroup, file.name)
        };
        Self {
            store: self.store.or(file.store),
            duration: self.duration.or(file.duration),
            shim_dir: self.shim_dir.or(file.shim_dir),
            listen: self.listen.or(file.listen),
            pid,
            cgroup,
            name,
            nri_socket: self.nri_socket.or(file.nri_socket),
            opt_out_namespace: [file.opt_out_namespace, self.opt_out_namespace].concat(),
            max_overhead: self.max_overhead.or(file.max_overhead),
            cpu_frequency: self.cpu_frequency.or(file.cpu_frequency),
            all_processes: self.all_processes.or(file.all_processes),
            no_allocations: self.no_allocations.or(file.no_allocations),
            pc_sampling: self.pc_sampling.or(file.pc_sampling),
            pc_sampling_interval: self.pc_sampling_interval.or(file.pc_sampling_interval),
            metrics_interval: self.metrics_interval.or(file.metrics_interval),
            label: [file.label, self.label].concat(),
            label_from_env: [file.label_from_env, self.label_from_env].concat(),
            group: self.group.or(file.group),
            raw_max_size: self.raw_max_size.or(file.raw_max_size),
            raw_max_age: self.raw_max_age.or(file.raw_max_age),
            summary_max_size: self.summary_max_size.or(file.summary_max_size),
            summary_max_age: self.summary_max_age.or(file.summary_max_age),
            sinks: file.sinks,
        }
    }
}

/// No shell has seen a path that comes from a file, a variable or `--flag=~/x`.
fn expand_home(path: &Path) -> anyhow::Result<PathBuf> {
    let mut parts = path.iter();
    let first = parts
        .next()
        .context("a path is empty; name a file or folder, or leave its key out")?;
    let first = first.to_string_lossy();
    ensure!(
        !first.starts_with('$'),
        "a path starts with $, but variables are not expanded; write it in full, or start it with ~/"
    );
    let home = match first.strip_prefix('~') {
        None => return Ok(path.into()),
        Some("") => std::env::home_dir(),
        Some(name) => nix::unistd::User::from_name(name)?.map(|user| user.dir),
    };
    let home =
        home.with_context(|| format!("{first} is nobody's home folder; write the path in full"))?;
    Ok(home.join(parts.as_path()))
}

fn folder(text: &str) -> Result<PathBuf, String> {
    expand_home(text.as_ref()).map_err(|error| error.to_string())
}

/// A value that may be written with or without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text in quotes or a number")]
enum Scalar {
    Text(String),
    Whole(i64),
    Real(f64),
}

impl Scalar {
    fn text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Whole(number) => number.to_string(),
            Self::Real(number) => number.to_string(),
        }
    }
}

/// Declares readers that take from the file what the flag's parser takes. Their errors say "it"
/// where the parser quotes the value.
macro_rules! readers {
    ($($name:ident: $type:ty = $parse:expr;)*) => {
        $(fn $name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<$type>, D::Error> {
            let text = Scalar::deserialize(from)?.text();
            let unquoted = |error: String| D::Error::custom(error.replace(&format!("{text:?}"), "it"));
            $parse(&text).map(Some).map_err(unquoted)
        })*
    };
}

readers! {
    path: PathBuf = folder;
    duration: Duration = values::duration;
    period: Duration = values::period;
    size: u64 = values::size;
    budget: Budget = str::parse::<Budget>;
    frequency: u32 = values::frequency;
    address: SocketAddr = values::address;
}

fn patterns<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Regex>, D::Error> {
    // The lines before the last repeat the pattern.
    let problem = |error: regex::Error| {
        let error = error.to_string();
        let cause = error
            .lines()
            .last()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        D::Error::custom(format!("not a regular expression: {cause}"))
    };
    Vec::<String>::deserialize(from)?
        .iter()
        .map(|pattern| Regex::new(pattern).map_err(problem))
        .collect()
}

fn namespaces<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(from)?;
    let parsed = names.iter().map(|name| labels::parse_namespace(name));
    parsed.collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn pairs<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, String)>, D::Error> {
    let table = std::collections::BTreeMap::<String, Scalar>::deserialize(from)?;
    table
        .into_iter()
        .map(|(key, value)| {
            labels::check_key(&key)
                .map(|()| (key, value.text()))
                .map_err(D::Error::custom)
        })
        .collect()
}

fn variables<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, String)>, D::Error> {
    let pairs = pairs(from)?;
    let checked = (pairs.iter()).try_for_each(|(key, _)| labels::check_key_of_variable(key));
    checked.map(|()| pairs).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_relative_path_counts_from_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("gpufl.toml");
        let text = "store = 's'\n[sinks.parca]\npassword_file = 'p'\nca_file = '/ca'";
        std::fs::write(&file, text).unwrap();
        let mut settings = Settings::read(&file).unwrap();
        assert_eq!(settings.store, Some(folder.path().join("s")));
        let files = Vec::from_iter(settings.sinks.paths_mut().map(|path| path.clone()));
        assert_eq!(files, ["/ca".into(), folder.path().join("p")]);
    }

    #[test]
    fn a_fault_in_the_file_is_named_with_its_line() {
        for (text, expected) in [
            ("store = 'a'\n\nstroe = 'b'", "line 3: stroe: unknown field"),
            (
                "\nraw_max_size = '10 apples'",
                "line 2: raw_max_size: it is not a size",
            ),
            (
                "raw_max_size = 10",
                "line 1: raw_max_size: it has no unit; write",
            ),
            (
                "summary_max_size = '1.5'",
                "line 1: summary_max_size: it has no unit",
            ),
            (
                "summary_max_size = '0GB'",
                "line 1: summary_max_size: it would keep nothing",
            ),
            (
                "listen = true",
                "line 1: listen: expected a text in quotes or a number",
            ),
            (
                "\nname = [\n'(']",
                "line 2: name: not a regular expression: unclosed group",
            ),
            (
                "opt_out_namespace = ['a, b']",
                "line 1: opt_out_namespace: not a namespace's name",
            ),
            ("store = ''", "line 1: store: a path is empty"),
            ("store = '$HOME/x'", "line 1: store: a path starts with $"),
            (
                "label = { pid = 1 }",
                "line 1: label: gpufl sets pid itself",
            ),
            (
                "label_from_env = { host = 'H' }",
                "line 1: label_from_env: host is the same for all",
            ),
            (
                "[sinks.otlp]\nheaders = 'A: b'",
                "line 2: sinks.otlp.headers: expected a map",
            ),
            ("[sinks.otlp]\ntenant = b", "line 2: tenant: "),
        ] {
            let error = Settings::parse(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
        let pasted = Settings::parse("store\u{a0}= 'a'").unwrap_err();
        assert!(pasted.starts_with("line 1: "), "{pasted}");
    }

    #[test]
    fn no_error_repeats_a_value() {
        let agent = "duration listen pid cgroup name max_overhead cpu_frequency all_processes \
                     metrics_interval label raw_max_size raw_max_age sinks sinks.otlp unknown \
                     nri_socket opt_out_namespace";
        let sink = "headers headers.a interval compression max_request_bytes frames labels raw url";
        let sink = sink.split(' ').map(|key| format!("sinks.otlp.{key}"));
        let mut errors = 0;
        for key in agent.split(' ').map(String::from).chain(sink) {
            for value in [
                "'Bearer 31337'",
                r#""(\"31337, expected 31337\n""#,
                "['(31337']",
                "[[31337]]",
                "-31337",
                "313370000000000000000000",
                "Bearer 31337",
                "'a'\nTok31337==",
            ] {
                if let Err(error) = Settings::parse(&format!("{key} = {value}")) {
                    assert!(!error.contains("31337"), "{key} = {value}: {error}");
                    errors += 1;
                }
            }
        }
        assert!(errors > 150, "{errors}");
    }

    #[test]
    fn a_tilde_is_a_home_folder() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("gpufl.toml");
        let text = "store = '~/x'\nshim_dir = '~root/y'\nsinks.parca.ca_file = '~/ca'";
        std::fs::write(&file, text).unwrap();
        let mut settings = Settings::read(&file).unwrap();
        let home = std::env::home_dir().unwrap();
        assert_eq!(settings.store, Some(home.join("x")));
        assert_eq!(settings.shim_dir, Some("/root/y".into()));
        assert_eq!(
            settings.sinks.paths_mut().next(),
            Some(&mut home.join("ca"))
        );
    }

    #[test]
    fn flags_override_the_file_key_by_key() {
        let file = Settings::parse(
            "store = 'f'\nlisten = 9464\ncgroup = ['/a']\n[label]\nteam = 'ml'\nrack = 7",
        )
        .unwrap();
        let flags = Settings {
            store: Some("flag".into()),
            pid: vec![1],
            label: vec![("team".into(), "infra".into())],
            ..Settings::default()
        };
        let merged = flags.over(file);
        assert_eq!(
            (merged.store, merged.listen),
            (Some("flag".into()), "127.0.0.1:9464".parse().ok())
        );
        assert_eq!((merged.pid, merged.cgroup), (vec![1], vec![]));
        let labels: gpufl_store::Labels = merged.label.into_iter().collect();
        assert_eq!(
            (labels["team"].as_str(), labels["rack"].as_str()),
            ("infra", "7")
        );
    }
}
