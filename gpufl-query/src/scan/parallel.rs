//! Reads files on several threads, and hands the results over in order.

use std::sync::mpsc::sync_channel;
use std::thread;

use crate::Error;

/// Each thread holds the results of one chunk, so this bounds memory.
const MAX_THREADS: usize = 6;

/// Calls `take` with each item's index and `work(item)`, in the order of `items`.
///
/// Items are cut into chunks whose `load` adds up to 1, and the threads take the chunks round-robin.
/// With single items, a thread that got a small file would wait for the large one before it.
pub fn in_order<T: Sync, R: Send>(
    items: &[T],
    load: impl Fn(&T) -> f64,
    work: impl Fn(&T) -> Result<R, Error> + Sync,
    mut take: impl FnMut(usize, R),
) -> Result<(), Error> {
    let mut sum = 0.0;
    let chunks = Vec::from_iter(items.split_inclusive(|item| {
        sum = load(item) + if sum < 1.0 { sum } else { 0.0 };
        sum >= 1.0
    }));
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let threads = threads.min(MAX_THREADS).min(chunks.len());
    thread::scope(|scope| {
        let work = &work;
        let start = |first: usize| {
            let (sender, receiver) = sync_channel(0);
            let own = chunks.iter().skip(first).step_by(threads);
            let mut results =
                own.map(move |chunk| chunk.iter().map(work).collect::<Result<Vec<_>, _>>());
            // A send fails once an error has dropped the receivers, which ends the thread.
            scope.spawn(move || results.all(|result| sender.send(result).is_ok()));
            receiver
        };
        let receivers: Vec<_> = (0..threads).map(start).collect();
        let mut index = 0;
        for receiver in receivers.iter().cycle().take(chunks.len()) {
            // Only a panic closes a channel early, and the scope passes that on.
            let Ok(results) = receiver.recv() else { break };
            for result in results? {
                take(index, result);
                index += 1;
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order_and_an_error_ends_them() {
        let items = Vec::from_iter(0..100usize);
        let load = |item: &usize| (item % 7) as f64 / 5.0;
        let mut seen = Vec::new();
        in_order(
            &items,
            load,
            |item| Ok(*item),
            |index, item| seen.push((index, item)),
        )
        .unwrap();
        assert!(seen.into_iter().eq((0..100).zip(0..100)));

        let work = |item: &usize| {
            if *item == 50 {
                Err(Error::Usage("bad".into()))
            } else {
                Ok(())
            }
        };
        let error = in_order(&items, load, work, |index, ()| assert!(index < 50)).unwrap_err();
        assert_eq!(error.to_string(), "bad");
    }
}
