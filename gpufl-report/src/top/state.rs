//! What `top` shows, and what its keys do.

use std::ops::ControlFlow;

use gpufl_query::report::Report;
use gpufl_query::units::share;
use gpufl_query::{Analysis, Error, History, View};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::document::{Document, Table};
use crate::sections::{gpu, nccl, program, recording};

const MAX_ROWS: usize = 500;
const PAGE: usize = 10;

/// The store's last seconds, at one moment.
pub struct Snapshot {
    pub title: String,
    pub report: Report,
    /// One for each of the report's devices.
    histories: Vec<History>,
    /// Each has a view of its own, and the first `tables_in_overview` are in the overview too.
    pub tables: Vec<(&'static str, Table)>,
    pub tables_in_overview: usize,
}

impl Snapshot {
    pub fn new(title: String, analysis: &Analysis, is_grouped: bool) -> Self {
        let report = Report::new(analysis, View::Default, 0);
        let mut tables = vec![
            ("Processes", recording::processes(&report, MAX_ROWS)),
            ("Kernels", gpu::kernels(&report, MAX_ROWS)),
            ("Lines", program::lines(&report, MAX_ROWS)),
        ];
        if is_grouped {
            tables.insert(0, ("Groups", recording::groups(&report, MAX_ROWS)));
        }
        if !report.hangs.is_empty() {
            tables.insert(0, (nccl::title(&report), nccl::stacks(&report, MAX_ROWS)));
        }
        let tables_in_overview = tables.len();
        if !report.collectives.is_empty() {
            tables.push(("NCCL", nccl::collectives(&report, MAX_ROWS)));
        }
        tables.extend([
            ("Idle", program::idle(&report, MAX_ROWS)),
            ("Ranges", program::ranges(&report, MAX_ROWS)),
            ("GPUs", gpu::devices(&report, MAX_ROWS)),
        ]);
        Self {
            title,
            histories: analysis.histories(),
            report,
            tables,
            tables_in_overview,
        }
    }

    /// A device's busy share in each of `count` equal parts of the time range, where it was observed.
    pub fn busy_shares(&self, device: usize, count: usize) -> Vec<Option<f64>> {
        let buckets = &self.histories[device].busy.values;
        let part = |at: usize| {
            let from = at * buckets.len() / count;
            let buckets = buckets
                .iter()
                .skip(from)
                .take(((at + 1) * buckets.len() / count - from).max(1));
            let (busy, observed) =
                buckets.fold((0, 0), |sum, bucket| (sum.0 + bucket.0, sum.1 + bucket.1));
            (observed > 0).then(|| share(busy, observed))
        };
        (0..count).map(part).collect()
    }

    /// Hangs, and why there may be nothing to show.
    pub fn hints(&self) -> Vec<String> {
        let mut hints = Vec::from_iter(self.report.hangs.iter().take(2).map(nccl::in_brief));
        hints.extend(recording::untraced(&self.report, 3));
        if self.report.devices.is_empty() && self.report.hangs.is_empty() {
            hints.insert(0, "No GPU work in this time. Is an agent writing here? For a finished recording, use `gpufl report`.".into());
        }
        hints
    }

    /// The same as text, with at most `rows` rows in each table.
    pub fn into_document(self, rows: usize) -> Document {
        let subtitle = self.hints().join(" ");
        let mut document = Document::new(self.title, subtitle);
        let mut tables = self.tables;
        tables.rotate_right(1);
        for (title, mut table) in tables {
            table.omitted += table.rows.len().saturating_sub(rows);
            table.rows.truncate(rows);
            document.table(title, table);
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
            Ok(snapshot) => {
                // Some tables come and go, and the view stays on the one that it shows.
                let title = (self.view.checked_sub(1)).map(|at| self.snapshot.tables[at].0);
                let at = snapshot.tables.iter().position(|it| Some(it.0) == title);
                self.view = at.map_or(0, |at| at + 1);
                (self.snapshot, self.failure) = (snapshot, None);
            }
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
