//! What `top` shows, and what its keys do.

use std::ops::ControlFlow;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::analysis::Analysis;
use crate::analysis::model::Report;
use crate::outline::{gpu, program, recording};
use crate::render::document::{Block, Document, Table};
use crate::words::units::share;
use crate::{Error, View};

const MOST_ROWS: usize = 500;
const PAGE: usize = 10;

/// The store's last seconds, at one moment.
pub struct Snapshot {
    pub title: String,
    pub report: Report,
    /// Busy and observed nanoseconds in each step, for each of the report's devices.
    history: Vec<Vec<(u64, u64)>>,
    /// The views after the overview, whose first few make up the overview.
    pub tables: Vec<(&'static str, Table)>,
    pub tables_in_overview: usize,
}

impl Snapshot {
    pub fn new(title: String, analysis: &Analysis) -> Self {
        let report = analysis.report(View::Default, 0);
        let history = analysis.device_times().into_iter().map(|(_, time)| {
            Vec::from_iter(
                time.busy
                    .ns
                    .iter()
                    .zip(&time.idle.ns)
                    .map(|(busy, idle)| (*busy, busy + idle)),
            )
        });
        let mut tables = vec![
            ("Processes", recording::processes(&report, MOST_ROWS)),
            ("Kernels", gpu::kernels(&report, MOST_ROWS)),
            ("Lines", program::lines(&report, MOST_ROWS)),
        ];
        if !analysis.group_by.is_empty() {
            tables.insert(0, ("Groups", recording::groups(&report, MOST_ROWS)));
        }
        let tables_in_overview = tables.len();
        tables.extend([
            ("Idle", program::idle(&report, MOST_ROWS)),
            ("Ranges", program::ranges(&report, MOST_ROWS)),
            ("GPUs", gpu::devices(&report, MOST_ROWS)),
        ]);
        Self {
            title,
            history: history.collect(),
            report,
            tables,
            tables_in_overview,
        }
    }

    /// A device's busy share in each of `count` equal parts of the window, where it was observed.
    pub fn busy_shares(&self, device: usize, count: usize) -> Vec<Option<f64>> {
        let steps = &self.history[device];
        let part = |at: usize| {
            let from = at * steps.len() / count;
            let steps = steps
                .iter()
                .skip(from)
                .take(((at + 1) * steps.len() / count - from).max(1));
            let (busy, observed) = steps.fold((0, 0), |sum, step| (sum.0 + step.0, sum.1 + step.1));
            (observed > 0).then(|| share(busy, observed))
        };
        (0..count).map(part).collect()
    }

    /// Why there may be nothing to show.
    pub fn hints(&self) -> Vec<String> {
        let mut hints = recording::untraced(&self.report, 3);
        if self.report.devices.is_empty() {
            hints.insert(0, "No GPU work in this time. Is an agent writing here? For a finished recording, use `gpufl report`.".into());
        }
        hints
    }

    /// The same as text, with at most `rows` rows in each table.
    pub fn into_document(self, rows: usize) -> Document {
        let subtitle = self.hints().join(" ");
        let mut document = Document {
            title: self.title,
            subtitle,
            sections: Vec::new(),
        };
        let mut tables = self.tables;
        tables.rotate_right(1);
        for (title, mut table) in tables {
            table.omitted += table.rows.len().saturating_sub(rows);
            table.rows.truncate(rows);
            document.section(title, [Block::Table(table)]);
        }
        document
    }
}

pub struct State {
    pub snapshot: Snapshot,
    /// Why the last refresh failed.
    pub failure: Option<String>,
    /// 0 is the overview, and the rest are the snapshot's tables.
    pub view: usize,
    pub first_row: usize,
    pub paused: bool,
}

impl State {
    pub fn new(snapshot: Snapshot) -> Self {
        Self {
            snapshot,
            failure: None,
            view: 0,
            first_row: 0,
            paused: false,
        }
    }

    pub fn update(&mut self, snapshot: Result<Snapshot, Error>) {
        match snapshot {
            _ if self.paused => {}
            Ok(snapshot) => (self.snapshot, self.failure) = (snapshot, None),
            Err(error) => self.failure = Some(error.to_string()),
        }
    }

    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let views = self.snapshot.tables.len() + 1;
        let before = self.view;
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char(' ') => self.paused = !self.paused,
            KeyCode::Tab | KeyCode::Right => self.view = (self.view + 1) % views,
            KeyCode::BackTab | KeyCode::Left => self.view = (self.view + views - 1) % views,
            KeyCode::Char(digit @ '1'..='9') => {
                self.view = (digit as usize - '1' as usize).min(views - 1)
            }
            KeyCode::Down | KeyCode::Char('j') => self.first_row += 1,
            KeyCode::Up | KeyCode::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            KeyCode::PageDown => self.first_row += PAGE,
            KeyCode::PageUp => self.first_row = self.first_row.saturating_sub(PAGE),
            KeyCode::Home => self.first_row = 0,
            _ => {}
        }
        if self.view != before {
            self.first_row = 0;
        }
        ControlFlow::Continue(())
    }
}
