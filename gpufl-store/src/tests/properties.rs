//! Random histories against a model, and random damage.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    /// Some kernels, this long before or after now.
    Push(u32, i64),
    /// The clock moves, then a flush.
    Flush(i64),
    Finish,
}

fn step() -> impl Strategy<Value = Step> {
    let offset = prop_oneof![8 => -40 * SECOND..SECOND, 1 => -9 * DAY..9 * DAY, 1 => any::<i64>()];
    let tick = prop_oneof![6 => 0..15 * SECOND, 1 => -DAY..DAY];
    prop_oneof![
        6 => (1..40u32, offset).prop_map(|(count, offset)| Step::Push(count, offset)),
        4 => tick.prop_map(Step::Flush),
        1 => Just(Step::Finish),
    ]
}

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn any_history_keeps_every_row_once(
        steps in prop::collection::vec(step(), 1..30),
        segment_bytes in 1..40_000u64,
    ) {
        let (directory, fixture) = (scratch(), Fixture::new());
        let store = open(directory.path());
        let options = WriterOptions { segment_bytes, ..WriterOptions::default() };
        let (mut now, mut pushed) = (at(-30), 0);
        let mut writer = writer_with(directory.path(), now, options.clone());
        for step in steps {
            match step {
                Step::Push(count, offset) => {
                    let start = Timestamp(now.0.saturating_add(offset));
                    (pushed..pushed + count).for_each(|n| writer.push(&fixture.kernel(n, start)));
                    pushed += count;
                    continue;
                }
                Step::Flush(tick) => {
                    now.0 += tick;
                    writer.flush(now).unwrap();
                }
                Step::Finish => {
                    writer.finish(now).unwrap();
                    writer = writer_with(directory.path(), now, options.clone());
                }
            }
            prop_assert_eq!(numbers(&store), Vec::from_iter(0..pushed));
        }
        writer.finish(now).unwrap();
        prop_assert_eq!(numbers(&store), Vec::from_iter(0..pushed));
        assert_aggregates_match(&store, &numbers(&store));
        assert_joinable(&store);
        assert_only_parquet(directory.path());
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn damage_to_one_file_spares_the_others(
        finished: bool,
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let (directory, fixture) = (scratch(), Fixture::new());
        record(directory.path(), at(0), 0..3);
        let mut writer = writer(directory.path(), at(1));
        (3..50).for_each(|n| writer.push(&fixture.kernel(n, at(1))));
        if finished { writer.finish(at(1)) } else { writer.flush(at(1)) }.unwrap();
        let file = files(&directory.path().join("kernels")).pop().unwrap();
        let mut bytes = std::fs::read(&file).unwrap();
        for (index, byte) in changes {
            *index.get_mut(&mut bytes) = byte;
        }
        std::fs::write(file, bytes).unwrap();

        let batches: Vec<_> = open(directory.path()).scan(Table::Kernels).batches().unwrap().collect();
        prop_assert_eq!(batches[0].as_ref().unwrap().num_rows(), 3);
        for batch in batches {
            match batch {
                Ok(batch) => (0..batch.num_rows()).for_each(|row| drop(KernelColumns::new(&batch).name.get(row).to_owned())),
                Err(error) => prop_assert!(matches!(error, Error::NewerFormat { .. }), "{}", error),
            }
        }
    }

    #[test]
    fn a_date_reads_back(time: i64) {
        let date = Timestamp(time).date();
        prop_assert_eq!(Date::parse(&date.to_string()), Some(date));
        prop_assert!(Timestamp(time).to_string().starts_with(&date.to_string()));
    }
}
