//! What the page's script draws. `page/src/data.ts` declares the same fields.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpufl_query::diff::Comparison;
use gpufl_query::report::{self, Report};
use gpufl_query::trace::{Limits, Trace};
use gpufl_query::{Analysis, Error, History, View};
use gpufl_store::ProfileType;
use serde::Serialize;

use super::catalog::{Catalog, Kind, Style};
use super::sources::{SourceFile, SourceFolder};
use super::timeline::Timeline;
use crate::document::Subject;
use crate::escape::plain;

const MAX_SERIES: usize = 16;
/// These keep a page under 10 MB.
const TRACE_LIMITS: Limits = Limits {
    events: 150_000,
    steps: 100_000,
};

#[derive(Serialize)]
pub struct PageData {
    /// Which frames the flame graph shows at first.
    frames: &'static str,
    #[serde(flatten)]
    catalog: Catalog,
    profiles: Vec<Profile>,
    /// Whether the profiles are B and A of a comparison.
    compared: bool,
    charts: Vec<Chart>,
    findings: Vec<Finding>,
    /// The bytes that each line held at the highest peak, by its name.
    memory: BTreeMap<usize, u64>,
    timeline: Option<Timeline>,
    /// There are none without `--source`.
    files: Option<Vec<SourceFile>>,
}

#[derive(Serialize)]
struct Profile {
    r#type: &'static str,
    unit: &'static str,
    /// A site, its value and its number of events.
    sums: Vec<(usize, u64, u64)>,
    /// Whether any of that is an estimate.
    estimated: bool,
}

#[derive(Serialize)]
struct Finding {
    title: &'static str,
    evidence: String,
    advice: String,
    line: Option<usize>,
    /// The address of the first step that it names.
    step: Option<String>,
}

#[derive(Serialize)]
struct Chart {
    title: &'static str,
    unit: &'static str,
    step_ns: u64,
    series: Vec<Series>,
}

#[derive(Serialize)]
struct Series {
    name: String,
    values: Vec<Option<f32>>,
}

impl PageData {
    fn new(catalog: Catalog, view: View, profiles: Vec<Profile>) -> Self {
        Self {
            frames: match view {
                View::Default => "own",
                View::Python => "python",
                View::Native => "native",
                View::All => "all",
            },
            catalog,
            profiles,
            compared: false,
            charts: Vec::new(),
            findings: Vec::new(),
            memory: BTreeMap::new(),
            timeline: None,
            files: None,
        }
    }

    pub fn of_report(
        analysis: &mut Analysis,
        report: &Report,
        view: View,
        group_by: &[String],
        folder: Option<&SourceFolder>,
    ) -> Result<Self, Error> {
        let mut catalog = Catalog::new(Style {
            view,
            group_by: group_by.into(),
            by_function: false,
        });
        let kinds = ProfileType::ALL.iter();
        let profiles = kinds.map(|kind| profile(analysis, *kind, group_by, &mut catalog));
        let profiles = profiles.filter(|it| !it.sums.is_empty()).collect();
        let mut data = Self::new(catalog, view, profiles);
        let histories = analysis.histories();
        data.charts = charts(&histories, report);

        let trace = Trace::read(analysis, TRACE_LIMITS)?;
        if !trace.span.is_empty() && !trace.processes.is_empty() {
            data.timeline = Some(Timeline::new(&trace, report, &histories, &mut data.catalog));
        }
        data.findings = Vec::from_iter(report.findings.iter().map(|it| data.finding(it, report)));
        for line in report.memory.peaks.iter().take(1).flat_map(|it| &it.lines) {
            (data.memory).insert(data.catalog.line(&line.source), line.held.bytes);
        }
        let began = trace.processes.iter().map(|process| process.start).min();
        data.files = folder.map(|folder| {
            let own = data.catalog.names.iter().filter(|name| name.own);
            folder.read(own.filter_map(|name| name.place.as_ref()), began)
        });
        Ok(data)
    }

    pub fn of_comparison(comparison: &Comparison, view: View, group_by: &[String]) -> Self {
        let catalog = RefCell::new(Catalog::new(Style {
            view,
            group_by: group_by.into(),
            by_function: true,
        }));
        let pairs = comparison.sum_by(|sample| catalog.borrow_mut().site(sample));
        let side = |name, is_b: bool| {
            let sums = pairs.iter().map(|(site, pair)| {
                let value = if is_b { pair.values[1] } else { pair.expected };
                (*site, value.round() as u64, 0)
            });
            Profile {
                r#type: name,
                unit: comparison.unit,
                sums: sums.filter(|(_, value, _)| *value > 0).collect(),
                estimated: pairs.values().any(|pair| pair.estimated),
            }
        };
        let profiles = vec![side("B", true), side("A", false)];
        Self {
            compared: true,
            ..Self::new(catalog.into_inner(), view, profiles)
        }
    }

    pub fn has_charts(&self) -> bool {
        !self.charts.is_empty()
    }

    /// What follows `show=` in the address of a subject's detail, if the page knows of it.
    pub fn address(&mut self, subject: &Subject) -> Option<String> {
        let catalog = &mut self.catalog;
        let name = match subject {
            Subject::Line(line) => catalog.line(line),
            Subject::Function(name) => catalog.find(Kind::Native, name)?,
            Subject::Operation(name) => catalog.find(Kind::Gpu, name)?,
            Subject::Operator(name) => catalog.find(Kind::Operator, name)?,
            Subject::Range(name) => catalog.find(Kind::Range, name)?,
            Subject::Modules { title, paths } => catalog.modules(title, paths),
            Subject::Loop(index) => return self.timeline.as_ref()?.typical_step(*index),
            Subject::Step(kind, process, number) => {
                return self.timeline.as_ref()?.step(*kind, process, *number);
            }
        };
        Some(format!("name:{name}"))
    }

    fn finding(&mut self, finding: &report::Finding, report: &Report) -> Finding {
        let step = report.steps.iter().find_map(|found| {
            let mut slow = found.slow.iter();
            let slow = slow.find(|slow| finding.steps.contains(&slow.step))?;
            Some(Subject::step(found.kind, slow))
        });
        Finding {
            title: finding.title,
            evidence: plain(&finding.evidence).into(),
            advice: plain(&finding.advice).into(),
            line: finding.source.as_ref().map(|line| self.catalog.line(line)),
            step: step.and_then(|step| self.address(&step)),
        }
    }
}

fn profile(
    analysis: &Analysis,
    kind: ProfileType,
    group_by: &[String],
    catalog: &mut Catalog,
) -> Profile {
    let mut samples = analysis.profile(kind, View::All, group_by).samples;
    samples.sort_by_key(|sample| Reverse(sample.value));
    let mut sums = BTreeMap::<usize, [u64; 2]>::new();
    for (rank, sample) in samples.iter().enumerate() {
        let site = catalog.ranked_site(sample, rank);
        let [value, count] = sums.entry(site).or_default();
        *value = value.saturating_add(sample.value);
        *count = count.saturating_add(sample.count);
    }
    let sums = sums.into_iter();
    Profile {
        r#type: kind.name(),
        unit: kind.unit(),
        sums: Vec::from_iter(sums.map(|(site, [value, count])| (site, value, count))),
        estimated: samples.iter().any(|sample| sample.estimated),
    }
}

fn charts(histories: &[History], report: &Report) -> Vec<Chart> {
    let chart = |title, unit, points: fn(&History) -> (u64, Vec<Option<f64>>)| {
        let mut chart = Chart {
            title,
            unit,
            step_ns: 0,
            series: Vec::new(),
        };
        for (history, device) in histories.iter().zip(&report.devices).take(MAX_SERIES) {
            let (bucket_ns, values) = points(history);
            chart.step_ns = bucket_ns;
            if values.iter().any(Option::is_some) {
                chart.series.push(Series {
                    name: plain(&device.name).into(),
                    values: values.iter().map(|value| Some((*value)? as f32)).collect(),
                });
            }
        }
        chart
    };
    let mut charts = vec![
        chart("Busy share", "share", |history| {
            (history.busy.bucket_ns, history.busy_shares().collect())
        }),
        chart("Memory in use", "bytes", |history| {
            let memory = &history.memory_used_bytes;
            (memory.bucket_ns, memory.values.clone())
        }),
        chart("Power", "watts", |history| {
            let power = &history.power_watts;
            (power.bucket_ns, power.values.clone())
        }),
    ];
    charts.retain(|chart| !chart.series.is_empty());
    charts
}
