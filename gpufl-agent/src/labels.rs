//! A process's labels, from its control group, its script and an allow-list of its variables.

mod environment;
mod script;

use std::collections::HashMap;

use gpufl_stacks::AddressSpace;
use gpufl_store::Labels;

use self::script::split_arguments;
use crate::pods::{Pod, Pods};
use crate::procfs::{self, Stat};

const MAX_VALUE_CHARS: usize = 256;
/// The kernel keeps this much of a program's name.
const SHORT_NAME_BYTES: usize = 15;
const RANK_VARIABLES: [&str; 5] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
];
const JOB_VARIABLES: [&str; 4] = [
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "TORCHELASTIC_RUN_ID",
];
const HOST_KEY: &str = "host";
/// Readers and sinks take these from each row, so a label cannot replace them.
const OWN_KEYS: [&str; 6] = [
    "gpu_uuid",
    "gpu_model",
    "pid",
    "process",
    "range",
    "estimated",
];
const NAMESPACE_FILE: &str = "var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// Labels from outside a process. They replace those that gpufl finds in it.
#[derive(Clone, Debug, Default)]
pub struct LabelRules {
    /// The labels that every process gets.
    pub fixed: Labels,
    /// For each key, the variable of the process that holds its value.
    pub from_variables: Labels,
    /// What the container runtime has told of pods.
    pub pods: Pods,
}

/// What is kept of all that Linux says about a process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    labels: Labels,
    executable: Option<String>,
    /// Its script and rank, which tell apart two programs of the same name that one process execs
    /// in turn.
    pub role: String,
    pub opted_out: bool,
    /// Whether it numbers its threads differently from us.
    pub namespaced: bool,
    /// Where the stack of the program that this describes starts, if its variables are known.
    pub stack_start: Option<u64>,
    place: Place,
}

/// Where a process runs, which an exec does not change.
#[derive(Clone, Debug, Default)]
struct Place {
    cgroups: String,
    kubernetes_namespace: Option<String>,
}

/// What labels are made from.
#[derive(Default)]
struct Sources {
    variables: HashMap<String, String>,
    arguments: Vec<String>,
    /// The script of the Python that started it, if its arguments name none.
    launcher: Option<String>,
    place: Place,
}

impl Metadata {
    /// It is `None` if the process has gone, or is in the middle of an exec.
    pub fn read(pid: u32, space: &AddressSpace, rules: &LabelRules) -> Option<Self> {
        let image = Stat::read(pid)?.image?;
        let executable = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        let variables = environment::read(pid, space)?;
        let in_kubernetes = variables.contains_key("KUBERNETES_SERVICE_HOST");
        let arguments = split_arguments(&procfs::text(pid, "cmdline")?);
        let is_unnamed = script::name(&arguments).is_none();
        let sources = Sources {
            place: Place {
                cgroups: procfs::text(pid, "cgroup")?,
                kubernetes_namespace: in_kubernetes
                    .then(|| procfs::small_file_in_root(pid, NAMESPACE_FILE, 256))
                    .flatten()
                    .map(|name| name.trim().to_owned())
                    .filter(|name| is_dns_label(name)),
            },
            launcher: is_unnamed.then(|| script::of_ancestors(pid)).flatten(),
            arguments,
            variables,
        };
        if Stat::read(pid)?.image != Some(image) {
            return None;
        }
        Some(Self {
            executable: executable
                .file_name()
                .map(|name| name.to_string_lossy().into_owned()),
            namespaced: procfs::status_field(pid, "NSpid")
                .is_some_and(|ids| ids.split_whitespace().count() > 1),
            stack_start: Some(image.1),
            ..sources.into_metadata(rules)
        })
    }

    /// Of a process that is not dumpable, these are all that its user may read.
    pub fn read_missing_cgroups(&mut self, pid: u32) {
        if self.place.cgroups.is_empty() {
            self.place.cgroups = procfs::text(pid, "cgroup").unwrap_or_default();
        }
    }

    /// That of another program in the same place, given its blocks of arguments and variables.
    pub fn for_program(&self, arguments: &[u8], variables: &[u8], rules: &LabelRules) -> Self {
        let sources = Sources {
            variables: environment::parse(String::from_utf8_lossy(variables).split('\0')),
            arguments: split_arguments(&String::from_utf8_lossy(arguments)),
            launcher: None,
            place: self.place.clone(),
        };
        sources.into_metadata(rules)
    }

    /// The program's name, of which the kernel may have kept only the start.
    pub fn full_name(&self, short: &str) -> String {
        let longer = self
            .executable
            .as_deref()
            .filter(|full| short.len() == SHORT_NAME_BYTES && full.starts_with(short));
        longer.unwrap_or(short).to_owned()
    }

    pub fn labels(&self, name: &str, rules: &LabelRules) -> Labels {
        let mut labels = Labels::from([("service_name".into(), name.into())]);
        labels.extend(rules.fixed.clone());
        labels.extend(self.labels.clone());
        labels
    }
}

/// A process's rank in a distributed job, given its variables.
pub fn rank<'a>(variable: impl Fn(&str) -> Option<&'a str>) -> Option<u64> {
    RANK_VARIABLES
        .iter()
        .find_map(|name| variable(name)?.parse().ok())
}

/// Checks a key that the user gave.
pub fn check_key(key: &str) -> Result<(), String> {
    if key.is_empty()
        || !key
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-/".contains(&byte))
    {
        return Err(format!(
            "{key:?} is not a label's key; use letters, digits and _ . - /"
        ));
    }
    if OWN_KEYS.contains(&key) {
        return Err(format!("gpufl sets {key} itself; choose another key"));
    }
    Ok(())
}

/// Checks the key of a label whose value each process gives.
pub fn check_key_of_variable(key: &str) -> Result<(), String> {
    match key {
        HOST_KEY => {
            Err("host is the same for all processes; give it with --label host=NAME".into())
        }
        _ => check_key(key),
    }
}

/// Parses `KEY=VARIABLE`.
pub fn parse_variable(text: &str) -> Result<(String, String), String> {
    let (key, variable) = parse_pair(text)?;
    check_key_of_variable(&key).map(|()| (key, variable))
}

/// Checks the name of a Kubernetes namespace. One that no namespace can have would opt nothing out.
pub fn parse_namespace(name: &str) -> Result<String, String> {
    let problem =
        "not a namespace's name; give each by itself, in lower-case letters, digits and -";
    (is_dns_label(name).then(|| name.into())).ok_or(problem.into())
}

/// The host's name, unless the user's `labels` give another.
pub fn host(labels: &[(String, String)]) -> String {
    let given = labels.iter().rfind(|(key, _)| key == HOST_KEY);
    given
        .map(|(_, name)| name.clone())
        .or_else(|| Some(nix::unistd::gethostname().ok()?.to_string_lossy().into()))
        .unwrap_or_else(|| "unknown".into())
}

/// Parses `KEY=VALUE`.
pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    check_key(key).map(|()| (key.into(), value.into()))
}

impl Sources {
    fn into_metadata(self, rules: &LabelRules) -> Metadata {
        let opt_out = self.variables.get("GPUFL_OPT_OUT");
        Metadata {
            labels: self.labels(rules),
            role: self.role(),
            opted_out: opt_out.is_some_and(|value| gpufl_abi::is_on(value.as_bytes()))
                || self.pod(rules).is_some_and(|pod| pod.opted_out),
            place: self.place,
            ..Metadata::default()
        }
    }

    fn variable(&self, names: &[&str]) -> Option<&str> {
        // torchrun calls a job that has no id "none".
        names
            .iter()
            .filter_map(|name| self.variables.get(*name))
            .map(String::as_str)
            .find(|value| !value.is_empty() && *value != "none")
    }

    fn groups(&self) -> impl Iterator<Item = &str> {
        (self.place.cgroups)
            .lines()
            .filter_map(|line| line.splitn(3, ':').nth(2))
            .flat_map(|path| path.rsplit('/'))
    }

    /// The innermost container that the runtime knows decides, since a pod may run containers of its own.
    fn pod(&self, rules: &LabelRules) -> Option<Pod> {
        let (pods, mut ids) = (
            rules.pods.by_container(),
            self.groups().filter_map(container_id),
        );
        ids.find_map(|id| pods.get(id)).cloned()
    }

    fn labels(&self, rules: &LabelRules) -> Labels {
        let in_pod = self.place.cgroups.contains("kubepods")
            || self.variables.contains_key("KUBERNETES_SERVICE_HOST");
        let pod = in_pod
            .then(|| self.variable(&["POD_NAME", "HOSTNAME"]))
            .flatten();
        let namespace = in_pod
            .then(|| {
                self.variable(&["POD_NAMESPACE"])
                    .or(self.place.kubernetes_namespace.as_deref())
            })
            .flatten();
        let told = self.pod(rules);
        let pod = told.as_ref().map(|it| &*it.name).or(pod);
        let namespace = told.as_ref().map(|it| &*it.namespace).or(namespace);
        let slurm_job = self.groups().find_map(|group| {
            group
                .strip_prefix("job_")
                .filter(|id| id.parse::<u64>().is_ok())
        });
        let service = self
            .variable(&["OTEL_SERVICE_NAME"])
            .or(pod.map(workload))
            .or(self.variable(&["SLURM_JOB_NAME"]));
        let found = [
            (
                "service_name",
                service
                    .or_else(|| self.unit())
                    .or_else(|| script::name(&self.arguments))
                    .or(self.launcher.as_deref()),
            ),
            ("container_id", self.groups().find_map(container_id)),
            ("pod", pod),
            ("namespace", namespace),
            ("job_id", slurm_job.or(self.variable(&JOB_VARIABLES))),
            ("rank", self.variable(&RANK_VARIABLES)),
        ];
        let found = found
            .into_iter()
            .filter(|(key, _)| !rules.fixed.contains_key(*key));
        let asked = rules
            .from_variables
            .iter()
            .map(|(key, name)| (key.as_str(), self.variables.get(name).map(String::as_str)));
        found
            .chain(asked)
            .filter_map(|(key, value)| {
                Some((
                    key.to_owned(),
                    value?.chars().take(MAX_VALUE_CHARS).collect(),
                ))
            })
            .collect()
    }

    /// The systemd service, unless it is one that merely starts other people's programs.
    fn unit(&self) -> Option<&str> {
        const HOSTS: [&str; 9] = [
            "user@",
            "ssh",
            "cron",
            "slurm",
            "containerd",
            "docker",
            "kubelet",
            "getty",
            "gnome-terminal",
        ];
        let unit = self
            .groups()
            .find(|group| group.ends_with(".service") || group.ends_with(".scope"))?
            .strip_suffix(".service")?;
        (!HOSTS.iter().any(|host| unit.starts_with(host))).then_some(unit)
    }

    fn role(&self) -> String {
        let parts = [
            script::name(&self.arguments),
            self.variable(&RANK_VARIABLES),
        ];
        parts.map(Option::unwrap_or_default).join("/")
    }
}

fn is_dns_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}

/// Runtimes call a container's group `ID`, `docker-ID.scope`, `…:cri-containerd:ID` and the like.
fn container_id(group: &str) -> Option<&str> {
    group
        .split(['-', ':', '.'])
        .find(|part| part.len() == 64 && part.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// A pod's name without what its controller added: an ordinal, a random tail or a template's hash.
fn workload(pod: &str) -> &str {
    let generated = |part: &str| {
        part.bytes()
            .all(|byte| b"bcdfghjklmnpqrstvwxz2456789".contains(&byte))
    };
    let strip = |name, added: &dyn Fn(&str) -> bool| {
        str::rsplit_once(name, '-')
            .filter(|(_, last)| added(last))
            .map(|(rest, _)| rest)
    };
    let is_number = |part: &str| part.parse::<u64>().is_ok();
    match strip(pod, &|last| last.len() == 5 && generated(last)) {
        Some(rest) => strip(rest, &|last| {
            is_number(last) || (8..=10).contains(&last.len()) && generated(last)
        })
        .unwrap_or(rest),
        None => strip(pod, &is_number).unwrap_or(pod),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(
        cgroup: &str,
        variables: &[(&str, &str)],
        command: &str,
        rules: &LabelRules,
    ) -> String {
        let sources = Sources {
            launcher: None,
            variables: variables
                .iter()
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
            arguments: command.split(' ').map(String::from).collect(),
            place: Place {
                cgroups: format!("0::{cgroup}\n"),
                kubernetes_namespace: Some("ml".into()),
            },
        };
        (sources.into_metadata(rules))
            .labels("program", rules)
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn each_launcher_gives_its_labels() {
        let (id, none) = ("0a".repeat(32), LabelRules::default());
        let group = format!("/kubepods.slice/kubepods-pod1.slice/cri-containerd-{id}.scope");
        assert_eq!(
            labels(
                &group,
                &[("HOSTNAME", "llm-api-7d4b9c6f5d-x2k8p")],
                "vllm",
                &none
            ),
            format!(
                "container_id={id} namespace=ml pod=llm-api-7d4b9c6f5d-x2k8p service_name=llm-api"
            )
        );
        assert_eq!(
            labels(
                &format!("/system.slice/docker-{id}.scope"),
                &[("HOSTNAME", "h")],
                "python3 -u /w/train.py --key k",
                &none
            ),
            format!("container_id={id} service_name=train.py")
        );
        assert_eq!(
            labels("/system.slice/triton.service", &[], "python a.py", &none),
            "service_name=triton"
        );
        assert_eq!(
            labels(
                "/system.slice/slurmstepd.scope/job_42/step_0",
                &[
                    ("SLURM_JOB_NAME", "sweep"),
                    ("SLURM_PROCID", "0"),
                    ("RANK", "3")
                ],
                "a",
                &none
            ),
            "job_id=42 rank=3 service_name=sweep"
        );
        assert_eq!(
            labels(
                "/user.slice/user@1.service/a.scope",
                &[("TORCHELASTIC_RUN_ID", "none")],
                "python -m a.b",
                &none
            ),
            "service_name=a.b"
        );
    }

    #[test]
    fn nothing_outside_the_allow_list_is_kept() {
        for command in [
            "python -c secret",
            "python -uc secret",
            "python - secret",
            "server secret",
        ] {
            assert_eq!(
                labels("/", &[("TOKEN", "secret")], command, &LabelRules::default()),
                "service_name=program"
            );
        }
    }

    #[test]
    fn the_users_labels_win() {
        let pair = |key: &str, value: &str| Labels::from([(key.into(), value.into())]);
        let rules = LabelRules {
            fixed: pair("service_name", "mine"),
            from_variables: pair("run", "RUN"),
            ..LabelRules::default()
        };
        assert_eq!(
            labels("/", &[("RUN", "7")], "python a.py", &rules),
            "run=7 service_name=mine"
        );
    }

    #[test]
    fn controllers_suffixes_are_cut() {
        for (pod, expected) in [
            ("db-0", "db"),
            ("exporter-x2k8p", "exporter"),
            ("train-3-x2k8p", "train"),
            ("my-model", "my-model"),
        ] {
            assert_eq!(workload(pod), expected);
        }
    }
}
