//! Draws `top`'s screen.

use gpufl_query::units::{bytes, percent};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Tabs};

use super::state::{Snapshot, State};
use crate::document::Table;
use crate::escape::plain;
use crate::fit::{fit, width, wrap};
use crate::sections::finding_in_brief;
use crate::terminal::Screen;
use crate::text;

const KEYS: &str = "q quit   ←→ or 1-9 view   ↑↓ scroll   space pause";
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn draw(frame: &mut Frame, state: &mut State) {
    let area = frame.area();
    let columns = usize::from(area.width);
    let snapshot = &state.snapshot;
    let mut head = vec![Line::from(fit(&plain(&snapshot.title), columns).into_owned()).bold()];
    head.extend(gpus(snapshot, columns, usize::from(area.height / 3)));
    let findings = snapshot
        .report
        .findings
        .iter()
        .take(2)
        .map(finding_in_brief);
    for message in state
        .failure
        .iter()
        .cloned()
        .chain(snapshot.hints())
        .chain(findings)
    {
        head.extend(
            wrap(&plain(&message), columns)
                .into_iter()
                .map(|line| Line::from(line).yellow()),
        );
    }
    head.push(Line::default());

    let heights = [
        Constraint::Length(head.len() as u16),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ];
    let [head_area, tabs_area, body, foot] = Layout::vertical(heights).areas(area);
    frame.render_widget(Paragraph::new(head), head_area);
    let titles = ["Overview"]
        .into_iter()
        .chain(snapshot.tables.iter().map(|(title, _)| *title));
    let tabs = Tabs::new(
        titles
            .zip(1..)
            .map(|(title, number)| format!("{number} {title}")),
    );
    frame.render_widget(
        tabs.divider("")
            .padding("", "  ")
            .select(state.view)
            .highlight_style(Style::new().reversed()),
        tabs_area,
    );

    match state
        .view
        .checked_sub(1)
        .and_then(|index| snapshot.tables.get(index))
    {
        Some((title, rows)) => {
            // One line each goes to the title and the headings.
            let hidden = rows
                .rows
                .len()
                .saturating_sub(usize::from(body.height).saturating_sub(2));
            state.first_row = state.first_row.min(hidden);
            table(frame, body, title, rows, state.first_row);
        }
        None => {
            let tables = &snapshot.tables[..snapshot.tables_in_overview];
            let heights = Vec::from_iter(tables.iter().map(|(_, table)| table.rows.len() + 2));
            let areas = Layout::vertical(share_heights(&heights, body.height.into())).split(body);
            tables
                .iter()
                .zip(areas.iter())
                .for_each(|((title, rows), area)| table(frame, *area, title, rows, 0));
        }
    }
    let status = if state.paused {
        Span::from("PAUSED   ").yellow().bold()
    } else {
        Span::default()
    };
    frame.render_widget(Line::from(vec![status, KEYS.dim()]), foot);
}

fn table(frame: &mut Frame, area: Rect, title: &str, table: &Table, first_row: usize) {
    let mut lines = text::table(
        table,
        Screen {
            columns: area.width.into(),
            styled: false,
        },
    )
    .into_iter()
    .map(Line::from);
    let headings = lines.next().map(Line::bold);
    let lines = Vec::from_iter(
        headings
            .into_iter()
            .chain(lines.skip(first_row).take(area.height.into())),
    );
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(format!("{title} ").green().not_dim());
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

/// A line for each GPU: its name, busy share, readings, and busy share over time.
fn gpus(snapshot: &Snapshot, columns: usize, most: usize) -> Vec<Line<'static>> {
    let devices = &snapshot.report.devices;
    let texts = Vec::from_iter(devices.iter().take(most).map(|device| {
        let readings = &device.readings;
        let mut text = format!(
            "{}  {}",
            plain(&device.name),
            fit(&plain(&device.model), 22)
        );
        text += &format!(
            "  {:>7} busy",
            format!(
                "{}{}",
                if device.estimated { "~" } else { "" },
                device.busy_share.map_or("-".into(), percent)
            )
        );
        text.extend(
            readings
                .max_memory_used_bytes
                .map(|used| format!("  {:>8}", bytes(used as f64))),
        );
        text.extend(
            readings
                .mean_power_watts
                .map(|watts| format!("  {watts:4.0} W")),
        );
        text
    }));
    let margin = texts.iter().map(|text| width(text) + 2).max().unwrap_or(0);
    let mut lines = Vec::from_iter(texts.into_iter().enumerate().map(|(index, text)| {
        let level = |share: f64| LEVELS[(share * (LEVELS.len() - 1) as f64).round() as usize];
        let shares = snapshot.busy_shares(index, columns.saturating_sub(margin));
        let graph = String::from_iter(shares.into_iter().map(|share| share.map_or(' ', level)));
        let padding = " ".repeat(margin - width(&text));
        Line::from(vec![text.into(), padding.into(), graph.green()])
    }));
    if devices.len() > most {
        lines.push(Line::from(format!("… and {} more, under GPUs", devices.len() - most)).dim());
    }
    lines
}

/// Shares `room` evenly, and passes on what those that want less leave over.
fn share_heights(wanted: &[usize], room: usize) -> Vec<Constraint> {
    let fits = |cap: &usize| wanted.iter().map(|height| height.min(cap)).sum::<usize>() <= room;
    let cap = (0..=room).rev().find(fits).unwrap_or(0);
    wanted
        .iter()
        .map(|height| Constraint::Length(cap.min(*height) as u16))
        .collect()
}
