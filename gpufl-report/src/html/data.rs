//! What the page's scripts draw: the profiles as trees, and the charts.

use std::cmp::Reverse;

use foldhash::HashMap;
use gpufl_query::report::Report;
use gpufl_query::units::share;
use gpufl_query::{Analysis, History, Sample, View};
use gpufl_store::{ProfileType, Stack};
use serde::Serialize;

use crate::escape::plain;
use crate::flamegraph::path::{Naming, Role, path};

/// A browser slows down with more, and each further one is too thin to see.
const MAX_STACKS: usize = 10_000;
const MAX_SERIES: usize = 16;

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
    pub fn new(analysis: &Analysis, report: &Report, view: View, group_by: &[String]) -> Self {
        let mut frames = HashMap::default();
        let trees = ProfileType::ALL
            .iter()
            .map(|kind| tree(analysis, *kind, view, group_by, &mut frames));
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
    group_by: &[String],
    frames: &mut HashMap<FrameData, u64>,
) -> Tree {
    // The page hides Python or native frames by itself.
    let view = if view == View::All {
        view
    } else {
        View::Default
    };
    let mut samples = analysis.profile(kind, view, group_by).samples;
    samples.sort_by_key(|sample| Reverse(sample.value));
    let mut nodes = Vec::new();
    let mut children = HashMap::default();
    for (rank, mut sample) in samples.into_iter().enumerate() {
        if rank >= MAX_STACKS {
            sample = Sample {
                stack: Stack::new([]),
                operation: Some("[smaller stacks]".into()),
                ..sample
            };
        }
        let [short, full] =
            [Naming::Short, Naming::Full].map(|naming| path(&sample, group_by, naming));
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
    let histories = analysis.histories();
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
        chart("Busy share", "share", |History { busy, .. }| {
            let point = |&(busy, observed)| (observed > 0).then(|| share(busy, observed));
            (busy.bucket_ns, busy.values.iter().map(point).collect())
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
