//! Gives processes their ranks in NCCL, where their variables do not tell them apart.
//!
//! Workers that one task starts, as by `mp.spawn`, all inherit its rank, or have none.

use foldhash::HashMap;
use gpufl_store::Labels;

use crate::metrics::Progress;

const KEY: &str = "rank";

/// Where a process's `rank` label is from.
pub struct Rank {
    /// What its variables say.
    given: Option<String>,
    /// The size of the communicator that gave the label, or zero.
    ranks: u32,
}

impl Rank {
    pub fn new(labels: &Labels) -> Self {
        Self {
            given: labels.get(KEY).cloned(),
            ranks: 0,
        }
    }
}

/// One process, with its open communicators.
pub struct Member<'a> {
    pub pid: u32,
    pub rank: &'a mut Rank,
    pub labels: &'a mut Labels,
    pub communicators: Vec<Progress>,
}

/// Returns whether any label has changed.
pub fn relabel(members: Vec<Member>) -> bool {
    // A program that execs itself is there twice for a moment.
    let mut holders = HashMap::<_, Vec<u32>>::default();
    for member in &members {
        for communicator in &member.communicators {
            let key = (communicator.id, member.rank.given.clone());
            holders.entry(key).or_default().push(member.pid);
        }
    }
    let mut has_changed = false;
    for member in members {
        let places = (member.communicators.iter()).filter_map(|it| Some((it.id, it.place?)));
        let Some((id, (rank, ranks))) = places.max_by_key(|(_, (_, ranks))| *ranks) else {
            continue;
        };
        let given = member.rank.given.clone();
        let is_vague = given.is_none() || holders[&(id, given)].iter().any(|&it| it != member.pid);
        if is_vague && ranks > member.rank.ranks {
            member.rank.ranks = ranks;
            member.labels.insert(KEY.into(), rank.to_string());
            has_changed = true;
        }
    }
    has_changed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each has its hash, the process's rank and its size.
    type Communicators<'a> = &'a [(u64, u32, u32)];

    /// Each process has its label, and then its communicators at each of two flushes.
    fn labels_after(processes: &[(&str, [Communicators; 2])]) -> Vec<String> {
        let mut all = Vec::from_iter(processes.iter().map(|(given, _)| {
            let given = (!given.is_empty()).then(|| (KEY.into(), given.to_string()));
            let labels = Labels::from_iter(given);
            (Rank::new(&labels), labels)
        }));
        for flush in 0..2 {
            let members = (0..).zip(&mut all).map(|(pid, (rank, labels))| Member {
                pid,
                rank,
                labels,
                communicators: Vec::from_iter(processes[pid as usize].1[flush].iter().map(
                    |&(id, rank, ranks)| Progress {
                        id,
                        place: Some((rank, ranks)),
                        ..Progress::default()
                    },
                )),
            });
            relabel(members.collect());
        }
        Vec::from_iter(all.into_iter().map(|(_, labels)| labels[KEY].clone()))
    }

    #[test]
    fn workers_that_share_a_label_or_lack_one_get_their_ranks_in_the_largest_communicator() {
        for given in ["1", ""] {
            let labels = labels_after(&[
                (given, [&[(7, 0, 2)], &[(7, 0, 2), (9, 4, 8)]]),
                (given, [&[(7, 1, 2), (9, 5, 8)], &[(7, 1, 2), (9, 5, 8)]]),
                (given, [&[], &[(9, 6, 8)]]),
                (given, [&[(9, 7, 8)], &[(3, 0, 1)]]),
            ]);
            assert_eq!(labels, ["4", "5", "6", "7"]);
        }
    }

    #[test]
    fn labels_that_tell_ranks_apart_stay_also_beside_another_job() {
        let labels = labels_after(&[
            ("4", [&[(7, 0, 2)]; 2]),
            ("5", [&[(7, 1, 2)]; 2]),
            ("4", [&[(8, 1, 2)]; 2]),
        ]);
        assert_eq!(labels, ["4", "5", "4"]);
    }
}
