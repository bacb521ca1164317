//! The sections on distributed jobs: hangs, and collectives.

use gpufl_query::report::{Hang, HangRank, Report, Standing};
use gpufl_query::units::{self, counted, duration};

use super::program::abridge;
use super::recording::to_second;
use crate::document::{Block, Cell, Column, Document, Table};

/// A list names this many ranks, and counts the rest.
const MAX_NAMED: usize = 8;

fn state(standing: Standing) -> &'static str {
    match standing {
        Standing::Asleep => "asleep",
        Standing::Stopped => "stopped",
        Standing::Gone => "gone",
        Standing::Deadlocked => "deadlocked",
        Standing::Mismatched => "in another collective",
        Standing::Running => "still running",
        Standing::Waiting => "waiting",
        Standing::Other => "not involved",
    }
}

fn name(rank: &HangRank) -> String {
    let process = &rank.process_ref;
    let name = (rank.rank.as_ref()).map_or(process.process.clone(), |rank| format!("rank {rank}"));
    format!("{name} (pid {} on {})", process.pid, process.host)
}

fn names(ranks: &[&HangRank]) -> String {
    let mut text = Vec::from_iter(ranks.iter().take(MAX_NAMED).map(|it| name(it))).join(", ");
    if ranks.len() > MAX_NAMED {
        text += &format!(" and {} more", ranks.len() - MAX_NAMED);
    }
    text
}

/// A wait that goes on, or that the job ended in.
pub fn in_brief(hang: &Hang) -> String {
    let (missing, waiting) = sides(hang);
    let (names, waited) = (names(&missing), duration(hang.waited_ns as f64));
    let ranks = counted(waiting, "rank");
    let (verb, end) = match hang.ended {
        true => ("was", ", until the job ended"),
        false => ("is", ""),
    };
    let wait = match (missing.len(), waiting) {
        (count, _) if hang.all_called => format!(
            "after the same calls, {ranks} waited for {waited} for GPUs that were busy and moved no memory{end}. {}",
            match count {
                0 => "A collective does that while it waits for the network, or for a rank that gpufl does not see".into(),
                _ => format!("They lack {names}"),
            },
        ),
        (_, 0) => format!("{names} waited for each other for {waited}{end}"),
        _ => format!(
            "{names} {} at {}, where {ranks} waited for {waited}{end}",
            match (hang.hung || hang.ended, missing.len()) {
                (true, _) => "never arrived",
                (false, 1) => "has not arrived",
                (false, _) => "have not arrived",
            },
            collective(hang),
        ),
    };
    format!("{}: {wait}.{}", verdict(hang), cause(&missing, verb))
}

/// A wait at whose end the missing ranks came.
pub fn late_rank(wait: &Hang) -> String {
    let (missing, waiting) = sides(wait);
    format!(
        "Late rank: {} kept {} waiting at {} for at least {}, from {}.{}",
        names(&missing),
        counted(waiting, "rank"),
        collective(wait),
        duration(wait.waited_ns as f64),
        to_second(&wait.since),
        cause(&missing, "was"),
    )
}

/// The missing ranks, and how many wait.
fn sides(hang: &Hang) -> (Vec<&HangRank>, u64) {
    let missing = hang.ranks.iter().filter(|it| it.missing);
    let waiting = hang.ranks.iter().filter(|it| it.state == Standing::Waiting);
    (missing.collect(), waiting.count() as u64)
}

fn collective(hang: &Hang) -> &str {
    hang.collective.as_deref().unwrap_or("a graph's collective")
}

fn cause(missing: &[&HangRank], verb: &str) -> String {
    let Some(first) = missing.first() else {
        return String::new();
    };
    let place = (first.source.as_ref()).map(|line| format!(", last seen in {line}"));
    let subject = if missing.len() == 1 {
        "It"
    } else {
        "The first"
    };
    let (state, place) = (state(first.state), place.unwrap_or_default());
    format!(" {subject} {verb} {state}{place}.")
}

fn verdict(hang: &Hang) -> &'static str {
    if hang.hung { "Hang" } else { "Long wait" }
}

fn frames(rank: &HangRank) -> Vec<String> {
    match rank.stack.frames() {
        [] => vec!["[no stack]".into()],
        frames => abridge(frames),
    }
}

/// Each hang, with every rank's last stack. Ranks that stand at the same place share one.
pub fn hangs(document: &mut Document, report: &Report, rows: usize) {
    let mut blocks = Vec::new();
    for hang in report.hangs.iter().take(rows) {
        let mut facts = vec![
            ("Since", to_second(&hang.since).to_string()),
            ("Communicator", hang.communicator.to_string()),
        ];
        if hang.unseen_ranks > 0 {
            let ranks = counted(hang.unseen_ranks.into(), "rank");
            facts.push((
                "Not seen",
                format!("{ranks}, which may be the cause. Add their hosts' stores"),
            ));
        }
        let mut groups = Vec::<(_, Vec<_>)>::new();
        for rank in &hang.ranks {
            let key = (rank.state, rank.collectives, frames(rank));
            match groups.iter_mut().find(|(known, _)| *known == key) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((key, vec![rank])),
            }
        }
        let stacks = groups
            .into_iter()
            .map(|((standing, count, frames), ranks)| {
                let count = count.map(|it| format!(", after {}", counted(it, "collective")));
                let heading = format!(
                    "{}: {}{}",
                    names(&ranks),
                    state(standing),
                    count.unwrap_or_default()
                );
                Block::Stack { heading, frames }
            });
        blocks.extend([Block::Paragraph(in_brief(hang)), Block::Facts(facts)]);
        blocks.extend(stacks);
    }
    document.section(title(report), blocks);
    let late = report.late_rank.iter().map(late_rank);
    document.section("Late rank", late.map(Block::Paragraph));
}

/// What to call the worst of the report's hangs.
pub fn title(report: &Report) -> &'static str {
    report.hangs.first().map_or("", verdict)
}

/// The ranks of all hangs, each with its stack in one line.
pub fn stacks(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("Rank"),
        Column::word("State"),
        Column::name("Host").optional(),
        Column::number("PID"),
        Column::number("Collectives").optional(),
        Column::name("Line"),
        Column::name("Stack, from the leaf"),
    ];
    Table::of(
        columns,
        report.hangs.iter().flat_map(|it| &it.ranks),
        rows,
        |rank| {
            [
                Cell::maybe(rank.rank.as_ref(), Cell::text),
                Cell::text(state(rank.state)),
                Cell::text(&rank.process_ref.host),
                Cell::id(rank.process_ref.pid),
                Cell::maybe(rank.collectives, Cell::count),
                Cell::maybe(rank.source.as_ref(), Cell::line),
                Cell::text(frames(rank).join(" < ")),
            ]
        },
    )
}

pub fn collectives(report: &Report, rows: usize) -> Table {
    let columns = [
        Column::word("Collective"),
        Column::name("Communicator").optional(),
        Column::number("Ranks").optional(),
        Column::number("Calls").optional(),
        Column::number("Mean size"),
        Column::number("GPU time"),
        Column::number("Exposed"),
        Column::number("Waiting").optional(),
        Column::number("Bus bandwidth"),
        Column::name("Line"),
    ];
    Table::of(columns, &report.collectives, rows, |row| {
        let time = |ns| Cell::duration(ns).estimated(row.estimated);
        let mean_bytes = row
            .bytes
            .zip(row.count)
            .and_then(|(bytes, count)| bytes.checked_div(count));
        [
            Cell::text(row.name.as_deref().unwrap_or("[not seen]")),
            Cell::maybe(row.communicator.as_deref(), |id| {
                Cell::shortened(id.get(..8).unwrap_or(id), id)
            }),
            Cell::maybe(row.ranks, Cell::id),
            Cell::maybe(row.count, |count| {
                Cell::count(count).estimated(row.estimated)
            }),
            Cell::maybe(mean_bytes, Cell::bytes),
            time(row.total_ns),
            Cell::maybe(row.exposed_ns, time),
            Cell::maybe(row.waiting_ns, time),
            Cell::maybe(row.bus_bytes_per_second, |rate| {
                Cell::number(rate, units::bandwidth)
            }),
            Cell::line(&row.source),
        ]
    })
}
