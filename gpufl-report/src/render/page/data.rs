//! What the page's scripts draw: the profiles as trees, and the charts.

use std::cmp::Reverse;

use foldhash::HashMap;
use gpufl_store::{ProfileType, Stack};
use serde::Serialize;

use crate::analysis::Analysis;
use crate::analysis::metrics::{self, Gauge, Metrics};
use crate::analysis::model::Report;
use crate::render::path::{Naming, Role, path};
use crate::words::escape::plain;
use crate::words::units::share;
use crate::{Sample, View};

/// A browser slows down with more, and each further one is too thin to see.
const MOST_STACKS: usize = 10_000;
const MOST_SERIES: usize = 16;

#[derive(Serialize)]
pub struct PageData {
    view: &'static str,
    frames: Vec<FrameData>,
    profiles: Vec<Tree>,
    charts: Vec<Chart>,
}

/// The short name, the role, and the full name where it differs.
type FrameData = (String, Role, Option<String>);

#[derive(Serialize)]
struct Tree {
    r#type: &'static str,
    unit: &'static str,
    /// Parent, frame and own value of each node. The root is node 0, and is left out.
    nodes: Vec<u64>,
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
    pub fn new(analysis: &Analysis, report: &Report, view: View) -> Self {
        let mut frames = HashMap::default();
        let trees = ProfileType::ALL
            .iter()
            .map(|kind| tree(analysis, *kind, view, &mut frames));
        let profiles = trees.filter(|tree| !tree.nodes.is_empty()).collect();
        let mut frames = Vec::from_iter(frames);
        frames.sort_by_key(|(_, index)| *index);
        Self {
            view: match view {
                View::Python => "python",
                View::Native => "native",
                View::Default | View::All => "default",
            },
            frames: frames.into_iter().map(|(frame, _)| frame).collect(),
            profiles,
            charts: charts(analysis, report),
        }
    }

    pub fn has_profiles(&self) -> bool {
        !self.profiles.is_empty()
    }

    pub fn has_charts(&self) -> bool {
        !self.charts.is_empty()
    }
}

fn tree(
    analysis: &Analysis,
    kind: ProfileType,
    view: View,
    frames: &mut HashMap<FrameData, u64>,
) -> Tree {
    // The page hides Python or native frames by itself.
    let view = if view == View::All {
        view
    } else {
        View::Default
    };
    let mut samples = analysis
        .reading
        .profile(&analysis.source, kind, view, &analysis.group_by)
        .samples;
    samples.sort_by_key(|sample| Reverse(sample.value));
    let mut nodes = Vec::new();
    let mut children = HashMap::default();
    for (rank, mut sample) in samples.into_iter().enumerate() {
        if rank >= MOST_STACKS {
            sample = Sample {
                stack: Stack::new([]),
                operation: Some("[smaller stacks]".into()),
                ..sample
            };
        }
        let [short, full] =
            [Naming::Short, Naming::Full].map(|naming| path(&sample, &analysis.group_by, naming));
        let mut node = 0;
        for ((role, short), (_, full)) in short.into_iter().zip(full) {
            let next = frames.len() as u64;
            let frame = (
                plain(&short).into(),
                role,
                (short != full).then(|| plain(&full).into()),
            );
            let frame = *frames.entry(frame).or_insert(next);
            node = *children.entry((node, frame)).or_insert_with(|| {
                nodes.extend([node, frame, 0]);
                nodes.len() as u64 / 3
            });
        }
        let value = &mut nodes[node as usize * 3 - 1];
        *value = value.saturating_add(sample.value);
    }
    Tree {
        r#type: kind.name(),
        unit: kind.unit(),
        nodes,
    }
}

fn charts(analysis: &Analysis, report: &Report) -> Vec<Chart> {
    let times = analysis.device_times();
    let devices = || {
        times
            .iter()
            .zip(&report.devices)
            .take(MOST_SERIES)
            .map(|((_, time), device)| (*time, device))
    };
    let series = |name: &str, values: Vec<Option<f64>>| Series {
        name: plain(name).into(),
        values: values
            .into_iter()
            .map(|value| value.map(|value| value as f32))
            .collect(),
    };
    let busy = devices().map(|(time, device)| {
        let steps = time.busy.ns.iter().zip(&time.idle.ns);
        let shares = steps.map(|(busy, idle)| (busy + idle > 0).then(|| share(*busy, busy + idle)));
        series(&device.name, shares.collect())
    });
    let step_ns = times.first().map_or(0, |(_, time)| time.busy.step_ns());
    let mut charts = vec![Chart {
        title: "Busy share",
        unit: "share",
        step_ns,
        series: busy.collect(),
    }];

    let steps = metrics::steps(analysis.reading.gathered.span);
    let mut add = |title, unit, gauge: fn(&Metrics) -> &Gauge| {
        let lines = devices().filter_map(|(time, device)| {
            Some(series(
                &device.name,
                gauge(analysis.metrics.get(&time.uuid)?).series(&steps),
            ))
        });
        charts.push(Chart {
            title,
            unit,
            step_ns: steps.step_ns(),
            series: lines.collect(),
        });
    };
    add("Memory in use", "bytes", |metrics| &metrics.memory);
    add("Power", "watts", |metrics| &metrics.power);
    for chart in &mut charts {
        chart
            .series
            .retain(|series| series.values.iter().any(Option::is_some));
    }
    charts.retain(|chart| !chart.series.is_empty());
    charts
}
